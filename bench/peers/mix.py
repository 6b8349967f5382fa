"""The mixed load: of every ten jobs, seven are text, two send a 3 MB photo and one gets a 4 MB picture."""

import base64
import random
from functools import cache

RULES = ("text", "photo", "text", "text", "picture", "text", "photo", "text", "text", "text")


@cache
def _photo():
    return "data:image/jpeg;base64," + base64.b64encode(random.Random(1).randbytes(3 * 2**20)).decode()


def job(number):
    """Its rule and inputs. No two photos are the same, so that none is stored only once."""
    rule, inputs = RULES[number % len(RULES)], {"product": "a gold cup"}
    return rule, inputs | ({"photo": f"{_photo()}{number:08}"} if rule == "photo" else {})
