// Gives test_markdown.py its ways to run the page's Markdown view.

async () => {
  const { MarkdownView } = await import("/page/markdown/view.js");

  /** Shows the text in pieces of `step` characters, and returns the element that shows it. */
  function stream(text, step, growing) {
    const container = document.createElement("div");
    const view = new MarkdownView(container);
    for (let end = step; end < text.length; end += step) view.show(text.slice(0, end), true);
    view.show(text, growing);
    return container;
  }

  /** Writes an element's children as `tag(children)`, which is shorter to read than HTML. */
  function outline(parent) {
    const describe = (node) => {
      if (node.nodeType === Node.TEXT_NODE) return node.data;
      if (node.matches(".code")) return `pre[${node.querySelector("span").textContent}](${node.lastChild.textContent})`;
      if (node.matches("div, table, thead, tbody")) return outline(node);
      const detail = node.getAttribute("href") ?? node.getAttribute("start") ?? node.getAttribute("class");
      return `${node.localName}${detail ? `[${detail}]` : ""}(${outline(node)})`;
    };
    return Array.from(parent.childNodes, describe).join("");
  }

  window.probe = {
    outline: ([text, step, growing]) => outline(stream(text, step, growing)),

    tagsAndLinks(text) {
      const elements = [...stream(text, Infinity, false).querySelectorAll("*")];
      const links = elements.filter((element) => element.matches("a"));
      return [elements.map((element) => element.localName), links.map((link) => link.protocol)];
    },

    lastCharacters: (text) => stream(text, Infinity, true).textContent.slice(-3),

    /** Returns how many characters the view takes from the text, over all of its updates. */
    charactersRead([text, step]) {
      const view = new MarkdownView(document.createElement("div"));
      let count = 0;
      for (let end = step; end < text.length; end += step) {
        const slice = (start) => {
          count += end - start;
          return text.slice(start, end);
        };
        view.show({ slice }, true);
      }
      return count;
    },

    keepsNodes([before, after]) {
      const container = document.createElement("div");
      const view = new MarkdownView(container);
      view.show(before, true);
      const nodes = [...container.querySelectorAll("*")].flatMap((element) => [element, ...element.childNodes]);
      view.show(before + after, false);
      return nodes.every((node) => container.contains(node));
    },
  };
}
