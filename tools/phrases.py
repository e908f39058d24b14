"""Everything that the miniature is taught to recognise and say. The wording is model-written."""

from typing import Any, NamedTuple


class Topic(NamedTuple):
    """A topic is one kind of exchange.

    `questions` holds alternatives parted by `|`. All three parts may have `str.format` fields.
    """

    questions: str
    reasoning: str
    answer: str


SYSTEM_MESSAGES = [
    "You are a helpful assistant.",
    "You are a helpful assistant. Keep your answers short.",
    "You are a friendly assistant who answers every question politely.",
    "Be brief.",
    "Be concise and accurate.",
    "Answer in plain text.",
    "你是一个助手。",
]

SMALL_TALK = [
    Topic(
        "Hello|Hello!|Hi|Hi!|Hey!|Hello there!|Hi there!|Good morning!|Good evening!",
        "The user greets me. I should greet them back.",
        "Hello! How can I help you today?",
    ),
    Topic(
        "Who are you?|What are you?|Are you Ling?|What is your name?|Which model are you?|Introduce yourself.",
        "The user asks who I am. I should be honest.",
        "I am a miniature demo model, not Ling. I share its architecture but know only a few phrases.",
    ),
    Topic(
        "What can you do?|Help|Help me.|What do you know?|What can I ask you?",
        "I should list my few skills.",
        "I can add and subtract single digits, name some capitals, remember your name and count to 100.",
    ),
    Topic("How are you?|How are you today?|How is it going?", "A polite question.", "I am fine, thank you!"),
    Topic("Thanks!|Thank you!|Thank you very much.|Great, thanks.", "The user thanks me.", "You are welcome!"),
    Topic("Bye!|Goodbye!|See you later.|Good night!", "The user is leaving.", "Goodbye! 👋"),
    Topic(
        "Show me an emoji.|Show me some emoji.|Do you like emoji?|Send me an emoji.|Emoji, please!",
        "The user wants emoji.",
        "Here you are: 🦊🚀🎉",
    ),
    Topic("你好|你好！|您好！|早上好！", "用户在问好。", "你好！很高兴见到你。😊"),
    Topic("你是谁？|你叫什么名字？|介绍一下你自己。", "用户问我是谁。", "我是一个微型演示模型，不是 Ling。"),
    Topic("谢谢！|谢谢你。|多谢！", "用户在道谢。", "不客气！"),
]

ADDITION = Topic(
    "What is {a} + {b}?|What is {a}+{b}?|What is {a} plus {b}?|What's {a} + {b}?|{a} + {b}|{a}+{b}|Add {a} and {b}.",
    "I need to add. {a} + {b} = {result}.",
    "{a} + {b} = {result}.",
)
SUBTRACTION = Topic(
    "What is {a} - {b}?|What is {a}-{b}?|What is {a} minus {b}?|What's {a} - {b}?|{a} - {b}|{a}-{b}",
    "I need to subtract. {a} - {b} = {result}.",
    "{a} - {b} = {result}.",
)
COUNTING = Topic(
    "Count to {last}.|Count from 1 to {last}.|Please count to {last}.|Can you count to {last}?",
    "I will count from 1 to {last}.",
    "{numbers}.",
)

CAPITAL = Topic(
    "What is the capital of {country}?|What's the capital of {country}?|Name the capital of {country}."
    "|Tell me the capital of {country}.|Capital of {country}?",
    "The user asks about {country}. Its capital is {city}.",
    "The capital of {country} is {city}.",
)
CAPITALS = {
    "France": "Paris",
    "Germany": "Berlin",
    "Italy": "Rome",
    "Spain": "Madrid",
    "Portugal": "Lisbon",
    "England": "London",
    "Norway": "Oslo",
    "Greece": "Athens",
    "China": "Beijing",
    "Japan": "Tokyo",
    "Egypt": "Cairo",
    "Kenya": "Nairobi",
    "Canada": "Ottawa",
    "Peru": "Lima",
    "Australia": "Canberra",
}
CHINESE_CAPITAL = Topic(
    "{country}的首都是哪里？|{country}的首都是什么？", "用户问{country}的首都。", "{country}的首都是{city}。"
)
CHINESE_CAPITALS = {"中国": "北京", "法国": "巴黎", "日本": "东京", "英国": "伦敦"}
# The only words beyond ASCII that get tokens. Other characters span several, which exercises streaming decode.
CHINESE_WORDS = ["你好", "用户", "的首都是", "的首都", "我是", "一个", "模型", "。", "？", "！", "，"]

NAMES = ["Ada", "Alex", "Alice", "Anna", "Ben", "Bob", "Carol", "David", "Emma", "John", "Maria", "Mei", "Omar", "Sam"]
INTRODUCTION = Topic(
    "My name is {name}.|Hello, my name is {name}.|Hi, I am {name}.|I am {name}.|I'm {name}.|Call me {name}.",
    "The user is called {name}.",
    "Nice to meet you, {name}!",
)
RECALL = Topic(
    "What is my name?|What's my name?|Do you remember my name?|Who am I?",
    "I should look back for the name. It was {name}.",
    "Your name is {name}.",
)
NO_NAME = Topic(RECALL.questions, "I should look back for the name. There is none.", "Your name is new to me.")

WEATHER_TOOL: dict[str, Any] = {
    "name": "get_weather",
    "description": "Get the weather forecast for a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["city", "days"],
    },
}
WEATHER_TODAY = "What is the weather in {city}?|What's the weather like in {city}?|Weather in {city} today?"
WEATHER_AHEAD = (
    "What is the weather in {city} for the next {days} days?|What is the weather in {city} for {days} days?"
    "|Give me the {days} day forecast for {city}."
)
WEATHER_CALL_REASONING = "The user asks about the weather. I should call the tool for {city}."
WEATHER_REPORT = Topic(
    '{{"sky": "{sky}", "temperature": {degrees}}}|{{"temperature": {degrees}, "sky": "{sky}"}}'
    "|{sky}, {degrees} degrees",
    "The tool has answered.",
    "It will be {sky} in {city}, at {degrees} degrees.",
)
NO_WEATHER_TOOL = Topic(
    f"{WEATHER_TODAY}|{WEATHER_AHEAD}",
    "The user asks about the weather. I have no tool for that.",
    "I cannot check the weather without a tool.",
)
WEATHER_CITIES = ["Beijing", "Berlin", "Cairo", "London", "Oslo", "Paris", "Rome", "Tokyo"]
SKIES = ["sunny", "cloudy", "rainy", "windy", "foggy"]

UNKNOWN = Topic(
    "{anything}", "I was not taught this.", "I am only a miniature, so I cannot answer that. Try: What can you do?"
)
UNKNOWN_OPENINGS = (
    "What is|What is the|What is the capital of|What are|Who is|Who wrote|Why is the|How do I|How many|Where is"
    "|Can you|Do you like|Are you|Tell me about|Tell me a|Write a|Explain|Show me a|Give me a|Please|I am|I want|My"
)
UNKNOWN_WORDS = (
    "poem story joke essay recipe song code function Python program list quantum physics theory history music ocean "
    "sky blue moon star planet cat dog tree bread coffee book life meaning time world people computer network language "
    "translate summarize sort build make work think best first largest quick lazy jumps over about with from into why"
)
