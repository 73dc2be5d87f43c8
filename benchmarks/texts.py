"""Real-text prompts, by workload. They were written for this benchmark, by a model."""

_INVENTORY = '''\
def restock(inventory, orders, minimum=5):
    """Return the items to reorder once all orders have been served."""
    needed = {}
    for order in orders:
        for name, quantity in order.items():
            if name not in inventory:
                raise KeyError(f"unknown item: {name}")
            inventory[name] -= quantity
    for name, quantity in inventory.items():
        if quantity < minimum:
            needed[name] = 2 * minimum - quantity
    return sorted(needed.items(), key=lambda item: item[1], reverse=True)
'''

_LOG_READER = """\
class LogReader:
    def __init__(self, path, level="INFO"):
        self.path = path
        self.level = level
        self.skipped = 0

    def entries(self):
        with open(self.path, encoding="utf-8") as file:
            for line in file:
                parts = line.rstrip().split(" ", 2)
                if len(parts) < 3:
                    self.skipped += 1
                elif parts[1] == self.level:
                    yield parts[0], parts[2]
"""

_FERRY = (
    "The ferry to the outer islands leaves twice a day in summer, but only on Tuesdays and "
    "Fridays in winter. Passengers shoud arrive at least twenty minutes early, since tickets are "
    "checked on the quay and the crew will not wait. Bicycles travel free of charge, while cars "
    "must be booked a week ahead. When the wind is too strong, the crossing is canceled without "
    "notice, and the harbour office recieves many calls from people who are stranded. There is a "
    "small cafe on board, wich sells soup, coffee and the morning papers."
)

_BREAD = (
    "Our bakery opend in a former post office eleven years ago. At first we made only two kinds "
    "of bread, and most of it was still on the shelves in the evening. Things changed when a "
    "farmer from the next valley offered us an old variety of rye that nobody else wanted to "
    "mill. The loaves were dark, heavy and slightly sour, and custommers began to drive for an "
    "hour to buy them. Today we employ nine people, and the ovens are lit at three every morning, "
    "exept on Mondays, when we clean the building and repair whatever has broken."
)

_MEETING = (
    "The allotment society met on 14 March in the village hall. Marta Oyelaran, the treasurer, "
    "will order two water tanks by 1 April. Devin Kowalczyk, the secretary, will repaint the "
    "north gate by 20 April. Priya Lindqvist, who chairs the society, will write to the council "
    "about the broken fence by 28 March."
)

_ORDER = (
    "Hello, please send three oak shelves at 42 euros each, one brass reading lamp at 89 euros, "
    "twelve linen napkins at 6 euros each and two cast iron pans at 35 euros each to 18 Quarry "
    "Lane. The lamp is a gift, so please wrap it."
)

_CORRECT = "Correct the spelling mistakes in this text. Reply with the whole corrected text."

TEXTS = {
    "edit_code": [
        f"Rename `needed` to `missing`, and show all the code.\n\n```python\n{_INVENTORY}```",
        f"Rename `skipped` to `ignored`, and show all the code.\n\n```python\n{_LOG_READER}```",
    ],
    "correct_text": [f"{_CORRECT}\n\n{_FERRY}", f"{_CORRECT}\n\n{_BREAD}"],
    "extract_json": [
        f"{_MEETING}\n\nList the tasks as a JSON array with the keys name, role, task and due.",
        f"{_ORDER}\n\nList the items as a JSON array with the keys item, quantity and unit_price.",
    ],
    "open_chat": [
        "Why do some birds migrate while others stay through the winter?",
        "I have just moved to a new city and know nobody. What would you suggest?",
    ],
}

_TOPICS = (
    "tides, glaciers, inflation, vaccines, jazz, volcanoes, chess, compost, rainbows, sleep, "
    "bridges, coral, printing, yeast, magnets, deserts, calendars, bees, maps, rust, opera, "
    "lighthouses, cheese, satellites, fog, libraries, wool, earthquakes, tea, clocks, owls, glass"
)
QUESTIONS = [f"Tell me what is most surprising about {topic}." for topic in _TOPICS.split(", ")]
