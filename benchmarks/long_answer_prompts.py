"""The prompts of long_answers.py, and the schemas that its JSON and tool calls must fit. None is calibrated on."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

ESSAYS = [
    "Write a long story about a night porter who finds a violin in a hotel lift.",
    "Explain in detail how a bicycle's derailleur works, and how to adjust one that skips.",
    "List twenty-five different things to do with a rainy afternoon, with a sentence on each.",
    "Write a long dialogue in which a customer tries to return a tent, and the clerk has doubts.",
    "Write a poem of ten stanzas about a town that is moved to make room for a reservoir.",
    "Write a Python class for a parking garage, with tickets, fees by the hour, and unit tests.",
    "Give a day-by-day plan for a beginner who wants to swim a kilometre within three weeks.",
    "A tank fills through two pipes in 6 and 9 hours, and drains in 12. When is it full? Check each step twice.",
    "Write a long, friendly letter that persuades a neighbour to share the cost of a new fence.",
    "Write a bash script that rotates log files by size and age, and then explain every line.",
    "Erzähle ausführlich von einem Bäcker, der eines Morgens kein Mehl mehr hat.",
    "Compare renting and buying a home at length, from as many points of view as you can.",
]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Recipe(Strict):
    title: str
    minutes: int
    ingredients: list[str]
    vegetarian: bool


class Stop(Strict):
    town: str
    nights: int


class Trip(Strict):
    name: str
    stops: list[Stop]


class Ticket(Strict):
    summary: str
    severity: Literal["low", "medium", "high"]
    steps: list[str]


class Product(Strict):
    name: str
    price: float
    in_stock: bool


class Shop(Strict):
    products: list[Product]


# For each schema: how the prompt describes it, and the subjects to ask about.
_DOCUMENTS: dict[type[Strict], tuple[str, list[str]]] = {
    Recipe: (
        '"title" (string), "minutes" (integer), "ingredients" (list of strings) and "vegetarian" (boolean)',
        ["a lentil soup", "a fish pie", "pancakes", "a plum cake"],
    ),
    Trip: (
        '"name" (string) and "stops" (list of objects, each with "town" (string) and "nights" (integer))',
        [f"a trip with four stops in {land}" for land in ("Portugal", "Japan", "Peru", "Norway")],
    ),
    Ticket: (
        '"summary" (string), "severity" ("low", "medium" or "high") and "steps" (list of three strings)',
        [
            f"a bug report: {bug}"
            for bug in ('the "Save" button does nothing', "dates are a day off", "the printer jams", "login is slow")
        ],
    ),
    Shop: (
        '"products" (list of objects, each with "name" (string), "price" (number) and "in_stock" (boolean))',
        [f"three products of {shop}" for shop in ("a bakery", "a hardware shop", "a florist", "a music shop")],
    ),
}
DOCUMENTS = [
    (f"Describe {subject}. Answer with one JSON object and nothing else. Its keys are {keys}.", schema)
    for schema, (keys, subjects) in _DOCUMENTS.items()
    for subject in subjects
]


class BookTable(Strict):
    """Reserve a table at a restaurant."""

    restaurant: str
    guests: int
    time: str


class SetThermostat(Strict):
    """Set the temperature of a room."""

    room: str
    degrees: float
    unit: Literal["celsius", "fahrenheit"]


class SendMessage(Strict):
    """Send a text message to one or more people."""

    recipients: list[str]
    text: str


class SearchFiles(Strict):
    """Search the files of a folder for a pattern."""

    folder: str
    pattern: str
    ignore_case: bool = False


_REQUESTS: dict[type[Strict], list[str]] = {
    BookTable: [
        "Book a table for 4 at The Copper Kettle at 19:30.",
        "We are two, and would like to eat at Mama Rosa at 20:00. Please reserve.",
        "Reserve for a party of eleven at Golden Wok, at 18:15.",
        "Get me a table for one at Chez Luc at 12:00.",
        "Six of us want lunch at Harbour Grill at 13:00. Make the booking.",
        "Please book O'Malley's for 3 guests at 21:45.",
    ],
    SetThermostat: [
        "Set the bedroom to 18 degrees Celsius.",
        "Make the kitchen 70 Fahrenheit.",
        "The nursery is cold. Turn it up to 21.5 Celsius.",
        "Put the garage's thermostat at 45 degrees Fahrenheit.",
        "I want twenty degrees Celsius in the study.",
        "Lower the living room to 66 F.",
    ],
    SendMessage: [
        "Text Ines that I will be ten minutes late.",
        "Send Tom and Priya a message that the rehearsal has moved to Friday.",
        'Message Oskar with exactly this: She said "yes"!',
        "Send a message to Ana, Ben and Chloe, thanking them for the flowers.",
        "Send the landlord a polite text that the tap is dripping again.",
        "Text Mum: Landed safely, will call tonight.",
    ],
    SearchFiles: [
        "Search the folder src for TODO.",
        "Find the word invoice in the folder documents, in any letter case.",
        "Which files in the folder logs contain 'timed out'? Search them.",
        "Look through the folder tests for the pattern def test_.*slow",
        "Search the folder recipes for saffron, ignoring case.",
        "Search the folder config for the text port = 8080.",
    ],
}
REQUESTS = [(request, tool) for tool, requests in _REQUESTS.items() for request in requests]


def _declaration(tool: type[Strict]) -> dict[str, Any]:
    parameters = tool.model_json_schema()
    about = {"name": parameters.pop("title"), "description": parameters.pop("description")}
    return {"type": "function", "function": about | {"parameters": parameters}}


TOOLS = [_declaration(tool) for tool in _REQUESTS]
