"""The page's Markdown, in a real browser."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.server.page.driver import Window

pytestmark = pytest.mark.slow

WHOLE = {
    "# One\n## Two ##\n#tag": "h3(One)h4(Two)p(#tag)",
    "Title\n===\n\n---\ntext\r\nmore": "h3(Title)hr()p(textbr()more)",
    "*a* **b** ***c*** ~~d~~ _e_": "p(em(a) strong(b) em(strong(c)) del(d) em(e))",
    "*a**b**c* **a *b* c**": "p(em(astrong(b)c) strong(a em(b) c))",
    "snake_case_name, 2 * 3 * 4, ~5 and **open": "p(snake_case_name, 2 * 3 * 4, ~5 and **open)",
    "**注意：**这是**“引文”**吗": "p(strong(注意：)这是strong(“引文”)吗)",
    r"\*a\* C:\dir &lt; &#65; &no;": r"p(*a* C:\dir < A &no;)",
    "`*a*` `` ` `` and ` alone": "p(code(*a*) code(`) and ` alone)",
    "- a\n  - b\n    1. c\n- d": "ul(li(p(a)ul(li(p(b)ol[1](li(p(c))))))li(p(d)))",
    "3. a\n  - b\n\n4. c\nlazy\n\nout": "ol[3](li(p(a)ul(li(p(b))))li(p(cbr()lazy)))p(out)",
    "- a\n\t- b": "ul(li(p(a)ul(li(p(b)))))",
    "- [x] done\n- [ ] open": "ul(li(p(☑ done))li(p(☐ open)))",
    "1. Run:\n   ```sh\n   ls\n     -l\n   ```\n2. b": "ol[1](li(p(Run:)pre[sh](ls\n  -l))li(p(b)))",
    "- Run:\n  ```\nls\n  ```\n- b": "ul(li(p(Run:)pre[](ls))li(p(b)))",
    "> a\n> > b\n> - c": "blockquote(p(a)blockquote(p(b))ul(li(p(c))))",
    "````md\n```\n# a\n```\n````\nb": "pre[md](```\n# a\n```)p(b)",
    "~~~\n\ta\n\n~~~\n\n    b": "pre[](\ta\n)pre[](b)",
    "x\n| a | b |\n|:-:|--:|\n| `c|d` | e\\|f<br>g |\ny": (
        "p(x)tr(th[align-center](a)th[align-right](b))tr(td[align-center](code(c|d))td[align-right](e|fbr()g))p(y)"
    ),
    "a | b\n-|-\n1 | 2 | 3": "tr(th(a)th(b))tr(td(1)td(2)td(3))",
    '[*a*](https://a.test/b_(c) "d")': "p(a[https://a.test/b_(c)](em(a)))",
    "(see https://a.test/b). <mailto:a@a.test>": (
        "p((see a[https://a.test/b](https://a.test/b)). a[mailto:a@a.test](mailto:a@a.test))"
    ),
    "[https://a.test](https://b.test) x[0](1) [y]": "p(a[https://b.test/](https://a.test) x[0](1) [y])",
    "![a cat](https://a.test/cat.png)": "p(a[https://a.test/cat.png](a cat))",
    "[a](javascript:alert(1)) [b](< JaVa\tScript:x>) [c](/health)": (
        "p([a](javascript:alert(1)) [b](< JaVa\tScript:x>) [c](/health))"
    ),
    "<script>alert(1)</script> <b onclick=x>": "p(<script>alert(1)</script> <b onclick=x>)",
}

HALF_WRITTEN = {
    "a **bo": "p(a strong(bo))",
    "a **bold*": "p(a strong(bold))",
    "a **": "p(a )",
    "2*3": "p(2*3)",
    "a `co": "p(a code(co))",
    "see [the docs](https://a.te": "p(see the docs)",
    "a\n-": "p(a)",
    "a\n\n##": "p(a)",
    "```py\nx = 1\n``": "pre[py](x = 1)",
    "| a | b": "tr(th(a)th(b))",
    "| a | b |\n|--": "tr(th(a)th(b))",
    "- *a\n- *b": "ul(li(p(*a))li(p(em(b))))",
}

FRAGMENTS = [
    *("\n", "\n", "\n\n", "\r\n", " ", "  ", "\t", "word", "字", "\u2028"),
    *("# ", "- ", "1. ", "> ", "---", "===", "```", "~~~", "|", "| a |\n", "|-|\n"),
    *("*", "**", "_", "~~", "`", "\\", "[", "![", "](", ")", "<", ">", '"', "&#60;"),
    *("https://a.test", "javascript:x", "data:text/html,x", "](javascript:x)", "<img src=x>", "<br>"),
]
texts = st.lists(st.sampled_from(FRAGMENTS), min_size=10, max_size=60).map("".join)

TAGS = {"p", "br", "hr", "em", "strong", "del", "code", "pre", "a", "blockquote", "ul", "ol", "li", "div", "span"}
TAGS |= {"h3", "h4", "h5", "h6", "table", "thead", "tbody", "tr", "th", "td", "button"}


@pytest.fixture(scope="module")
def probe(browser, client):
    """This calls a function of markdown_probe.js."""
    with browser.new_context() as context:
        window = Window(context)
        page = window.open(client).page
        page.evaluate(Path(__file__).with_name("markdown_probe.js").read_text())
        yield lambda name, argument: page.evaluate(f"(argument) => probe.{name}(argument)", argument)
    window.check()


def outline(probe, text, step=None, growing=False):
    return probe("outline", [text, step or len(text), growing])


def test_whole_texts(probe):
    assert {text: outline(probe, text) for text in WHOLE} == WHOLE
    assert {text: outline(probe, text, step=1) for text in WHOLE} == WHOLE


def test_half_written_texts(probe):
    assert {text: outline(probe, text, growing=True) for text in HALF_WRITTEN} == HALF_WRITTEN


@settings(max_examples=100)
@given(texts, st.integers(1, 7))
def test_a_streamed_text_ends_as_the_whole_one(probe, text, step):
    assert outline(probe, text, step) == outline(probe, text)


@given(texts)
def test_any_text_makes_only_harmless_elements(probe, text):
    tags, schemes = probe("tagsAndLinks", text)
    assert set(tags) <= TAGS
    assert set(schemes) <= {"https:"}


def test_settled_blocks_are_not_read_again(probe):
    text = "Some *text*.\n\n- a\n- b\n\n```\ncode\n```\n" * 300
    assert probe("charactersRead", [text, 10]) < 5 * len(text)


def test_a_growing_block_keeps_its_nodes_and_so_its_selection(probe):
    assert probe("keepsNodes", ["- a\n- b\n  ```\n  code", " and more\n  ```\n- c"])


def test_long_odd_texts_are_shown_to_their_end(probe):
    """Each would overflow the stack of a parser without limits, or keep a quadratic one busy for minutes."""
    count = 20_000
    starts = [piece * count for piece in ("> ", "- ", "[", "[a](", "*a ", "a* ", "`a``", "<http:", " \t", "|")]
    starts.append("*a " * count + "a* " * count)
    starts.append("[" * count + "](https://a.test)" * 2000)
    starts.append("|a" * 2000 + "\n" + "|-" * 2000 + "\n" + "|b\n" * 2000)
    for start in starts:
        assert probe("lastCharacters", f"{start} end") == "end", start[:10]
