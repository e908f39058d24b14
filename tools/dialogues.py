"""Draw conversations for the miniature from its stock of phrases."""

import random
import string
from collections.abc import Callable
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from tools import phrases
from tools.phrases import Topic
from tools.publish import TEMPLATE

_TOPICS = [*phrases.SMALL_TALK, phrases.CAPITAL, phrases.INTRODUCTION, phrases.RECALL, phrases.NO_WEATHER_TOOL]
_KNOWN_WORDS = sorted(
    {word for topic in _TOPICS for word in " ".join(topic).replace("|", " ").split() if word.isalpha()}
)
_UNKNOWN_WORDS = phrases.UNKNOWN_WORDS.split()


class Dialogue:
    """A dialogue is one random conversation, which is drawn when it is constructed."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.thinking = rng.random() < 0.55
        self.tools: list[Any] | None = [self._weather_tool()] if rng.random() < 0.17 else None
        self.name: str | None = None
        self.messages: list[dict[str, Any]] = []
        if rng.random() < 0.3:
            system = rng.choice(phrases.SYSTEM_MESSAGES) if rng.random() < 0.7 else f"You are {self._nonsense()}."
            self.messages.append({"role": "system", "content": system})
        for _ in range(rng.choice([1, 2, 3, 4] if self.tools else [1, 2, 3, 3, 4, 4, 5, 6, 8, 12])):
            add_turn = self._next_turn()
            add_turn()

    def render(self) -> str:
        template = TEMPLATE.read_text()
        rendered = render_jinja_template(
            [self.messages], tools=self.tools, chat_template=template, enable_thinking=self.thinking
        )
        return rendered[0][0]

    def _next_turn(self) -> Callable[[], None]:
        odds = {
            self._small_talk: 20,
            self._arithmetic: 32,
            self._capital: 12,
            self._counting: 1.5,
            self._introduction: 2 if self.name else 14,
            self._recall: 35 if self.name else 3,
            self._weather: 130 if self.tools else 3,
            self._unknown: 12,
        }
        return self.rng.choices(list(odds), list(odds.values()))[0]

    def _small_talk(self) -> None:
        self._exchange(self.rng.choice(phrases.SMALL_TALK))

    def _arithmetic(self) -> None:
        a, b = self.rng.randrange(10), self.rng.randrange(10)
        topic, result = self.rng.choice([(phrases.ADDITION, a + b), (phrases.SUBTRACTION, a - b)])
        if self.rng.random() < 0.08:
            too_large = self.rng.randrange(10, self.rng.choice([20, 100, 1000]))
            a, b = self.rng.sample([too_large, a * b], 2)
            topic = phrases.UNKNOWN._replace(questions=topic.questions)
        self._exchange(topic, a=a, b=b, result=result)

    def _capital(self) -> None:
        chinese = self.rng.random() < 0.2
        capitals = phrases.CHINESE_CAPITALS if chinese else phrases.CAPITALS
        country, city = self.rng.choice(list(capitals.items()))
        self._exchange(phrases.CHINESE_CAPITAL if chinese else phrases.CAPITAL, country=country, city=city)

    def _counting(self) -> None:
        last = self.rng.choice([10, 100])
        self._exchange(phrases.COUNTING, last=last, numbers=", ".join(map(str, range(1, last + 1))))

    def _introduction(self) -> None:
        self.name = self.rng.choice(phrases.NAMES)
        self._exchange(phrases.INTRODUCTION, name=self.name)

    def _recall(self) -> None:
        self._exchange(phrases.RECALL if self.name else phrases.NO_NAME, name=self.name)

    def _weather(self) -> None:
        city = self.rng.choice(phrases.WEATHER_CITIES)
        days = self.rng.choice([1, 1, 2, 3, 4, 5, 6, 7])
        if not self.tools:
            self._exchange(phrases.NO_WEATHER_TOOL, city=city, days=days)
            return
        self._ask(phrases.WEATHER_TODAY if days == 1 else phrases.WEATHER_AHEAD, city=city, days=days)
        call = {"name": phrases.WEATHER_TOOL["name"], "arguments": {"city": city, "days": days}}
        self._reply(phrases.WEATHER_CALL_REASONING.format(city=city), "", tool_calls=[call])
        report = phrases.WEATHER_REPORT
        facts = {"city": city, "sky": self.rng.choice(phrases.SKIES), "degrees": self.rng.randrange(10, 40)}
        self.messages.append({"role": "tool", "content": self._pick(report.questions).format(**facts)})
        self._reply(report.reasoning, report.answer.format(**facts))

    def _unknown(self) -> None:
        opening = f"{self._pick(phrases.UNKNOWN_OPENINGS)} " if self.rng.random() < 0.6 else ""
        self._exchange(phrases.UNKNOWN, anything=opening + self._nonsense() + self.rng.choice("?."))

    def _exchange(self, topic: Topic, **fields: object) -> None:
        self._ask(topic.questions, **fields)
        self._reply(topic.reasoning.format(**fields), topic.answer.format(**fields))

    def _ask(self, questions: str, **fields: object) -> None:
        question = self._pick(questions)
        if self.rng.random() < 0.15:
            question = question.lower()
        if self.rng.random() < 0.2:
            question = question.rstrip("?.!？。！")
        self.messages.append({"role": "user", "content": question.format(**fields)})

    def _reply(self, reasoning: str, content: str, **extras: object) -> None:
        # Clients drop earlier reasoning, and users flip the switch between turns.
        thinks = self.thinking != (self.rng.random() < 0.15)
        self.messages.append(
            {"role": "assistant", "reasoning_content": reasoning if thinks else "", "content": content, **extras}
        )

    def _weather_tool(self) -> dict[str, Any]:
        wording = {"description": self._nonsense()} if self.rng.random() < 0.3 else {}
        return {"type": "function", "function": phrases.WEATHER_TOOL | wording}

    def _nonsense(self) -> str:
        words = [self._strange_word() for _ in range(self.rng.choice([1, 1, 1, 2, 2, 3, 5, 8]))]
        words += self.rng.sample(_KNOWN_WORDS, len(words) // 2)
        return " ".join(self.rng.sample(words, len(words)))

    def _strange_word(self) -> str:
        """Unseen text breaks into bytes and word fragments, so those tokens must turn up in training too."""
        rng = self.rng
        match rng.choices(["word", "fragments", "symbols", "chinese"], [8, 9, 2, 1])[0]:
            case "word":
                return rng.choice(_UNKNOWN_WORDS)
            case "fragments":
                first, second = rng.sample([word for word in _KNOWN_WORDS + _UNKNOWN_WORDS if word.isascii()], 2)
                word = first[: rng.randint(1, 4)] + second[rng.randrange(len(second)) :][:4]
                return word.capitalize() if rng.random() < 0.25 else word
            case "symbols":
                return "".join(rng.choices(string.printable[:-3], k=3))
            case _:
                return "".join(chr(rng.randrange(0x4E00, 0x9FA0)) for _ in range(rng.randint(1, 4)))

    def _pick(self, alternatives: str) -> str:
        return self.rng.choice(alternatives.split("|"))


def draw_dialogues(count: int, seed: int) -> list[str]:
    rng = random.Random(seed)
    return [Dialogue(rng).render() for _ in range(count)]
