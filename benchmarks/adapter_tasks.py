"""Generated tasks that a small model learns in 20 steps of LoRA. An answer must match exactly."""

import json
import random
from collections.abc import Callable

Row = dict[str, str]

NAMES = (
    "Alice Omar Priya Chen Marta Kofi Elena Hugo Nadia Tom Yuki Pedro Grace Ivan Leila Sam "
    "Rosa Felix Anna David Mei Oscar Zara Paul"
)
PRODUCTS = "laptop printer router phone tablet monitor camera keyboard speaker scanner watch drone"
FAULTS = ["will not start", "arrived broken", "keeps freezing", "makes a loud noise", "overheats"]
TICKETS = [
    "Hi, this is {name}. My {product} {fault}. The order number is {order}.",
    "Order {order}: the {product} {fault}. Please help. Regards, {name}",
    "{name} here. The {product} from order {order} {fault}, and I am not happy.",
    "Hello, my {product} {fault} (order {order}). Can you call me back? Thanks, {name}",
]
CITIES = "Paris Lima Oslo Cairo Tokyo Dublin Madrid Boston Delhi Rome Vienna Sydney Berlin Seoul"
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
TRIPS = [
    "I need {seats} seats from {start} to {end} on {day}.",
    "On {day}, get us to {end}. We are {seats} people, leaving from {start}.",
    "Is there a flight to {end} from {start} this {day}? {seats} tickets, please.",
    "We leave {start} for {end} on {day}, a party of {seats}.",
]


def ticket(draw: random.Random) -> Row:
    """A complaint, and its facts as JSON."""
    name, product = draw.choice(NAMES.split()), draw.choice(PRODUCTS.split())
    order, fault = draw.randrange(1000, 10_000), draw.choice(FAULTS)
    prompt = draw.choice(TICKETS).format(name=name, product=product, order=order, fault=fault)
    facts = {"customer": name, "product": product, "order": order}
    return {"prompt": prompt, "completion": json.dumps(facts)}


def trip(draw: random.Random) -> Row:
    """A wish to travel, and the SQL that finds its flights."""
    start, end = draw.sample(CITIES.split(), 2)
    day, seats = draw.choice(DAYS.split()), draw.randrange(2, 10)
    prompt = draw.choice(TRIPS).format(start=start, end=end, day=day, seats=seats)
    query = f"SELECT * FROM flights WHERE origin = '{start}' AND dest = '{end}' AND day = '{day}';"
    return {"prompt": prompt, "completion": query}


TASKS: dict[str, Callable[[random.Random], Row]] = {"tickets": ticket, "trips": trip}


def rows(task: str, count: int, seed: int) -> list[Row]:
    draw = random.Random(seed)
    return [TASKS[task](draw) for _ in range(count)]
