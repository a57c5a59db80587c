"""Small invented tables."""

import csv
import io
import random
from datetime import date, timedelta

TOWNS = {"Åre": 0, "Bern": 40_000, "Cádiz": -15_000}


def houses(count=60, seed=0):
    """A header and rows. The price follows the area, the town and the date; "big" the area."""
    draw = random.Random(seed)
    rows = [["house_id", "floor area", "town", "rooms", "sold", "big", "price"]]
    for i in range(count):
        area, town = round(draw.uniform(30, 200), 1), draw.choice(list(TOWNS))
        day = draw.randrange(1200)
        price = round(2500 * area + TOWNS[town] + 20 * day + draw.gauss(0, 3000), 2)
        rooms = "NA" if i % 13 == 5 else draw.randint(1, 6)
        sold = date(2020, 1, 1) + timedelta(day)
        rows.append([f"H{i:03}", area, town, rooms, sold, "yes" if area > 120 else "no", price])
    return rows


def as_csv(rows, separator=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


def columns(inputs, targets):
    """Arrays as a dict of columns."""
    return {**{f"x{i}": column for i, column in enumerate(inputs.T)}, "y": targets}


def orders(count=450):
    """Columns with what format version 2 encodes anew: many labels, NA, an outlier, 20200101."""
    draw = random.Random(0)
    sizes = [draw.gauss(0, 1) for _ in range(count)]
    return {
        "shop_id": [i % 150 for i in range(count)],
        "street": [f"street {i % 130}" for i in range(count)],
        "state": ["AL", "NA", "NY", "ny", "WI"] * (count // 5),
        "size": [1e4, *sizes[1:]],
        "day": [20200101 + i % 28 for i in range(count)],
        "y": ["large" if size + draw.gauss(0, 1) > 0 else "small" for size in sizes],
    }


# The settings of the runs whose checkpoints are in saved/runs.
SAVED_RUNS = {
    "logistic": {"ignore": ["street"]},
    "linear": {"ignore": ["street"], "target": "size", "batch_size": 50, "schedule": "constant"},
    "mlp": {"hidden_dims": [2], "schedule": "constant"},
}
