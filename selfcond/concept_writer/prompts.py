"""The prompts for the model that writes a concept. Those of the two classes differ only in their subject."""

import random
from itertools import cycle, islice
from typing import NamedTuple

from selfcond.concepts.words import inflections, words

# Each request has openings, one of which starts the reply. Without them a model begins every reply alike.
FORMS = {
    "Write one short sentence about {}.": ("The", "A", "Some", "Every", "With", "There", "Many"),
    "Write a short sentence from a story about {}.": ("He", "She", "They", "The old", "When"),
    "State one short fact about {}.": ("Most", "In", "One", "The first", "People", "Today,", "The most"),
    "Give one short tip about {}.": ("Always", "Never", "Try", "If you", "Before", "Use", "Start"),
    "Write a line of news about {}.": ("A new", "Local", "Two", "Last week,", "Experts", "This year,"),
    "Describe a memory of {} in one sentence.": ("I", "We", "My", "Last summer,", "Yesterday,"),
    "Give your opinion of {} in one sentence.": ("I think", "The best", "For me,", "It is", "Nothing"),
    "Ask one short question about {}.": ("How", "What", "Why", "Do you", "Which", "Can", "Is"),
}

# The subjects of the negatives. They are many and varied, so that no single subject defines the class.
SUBJECTS = """
airports, ancient history, architecture, astronomy, banking, birds, books, boredom, camping, cars,
chemistry, chess, childhood, cities, clothes, computers, courage, courts of law, crime, dancing, deserts,
dogs, elections, electricity, factories, family, farming, fear, films, forests, friendship, furniture,
gardens, geography, grammar, happiness, holidays, hospitals, housework, insects, jobs, journalism,
languages, luck, mathematics, medicine, money, mountains, museums, music, neighbours, offices, old age,
painting, phones, photography, poetry, religion, restaurants, rivers, roads, running, school, ships,
shopping, sleep, soldiers, taxes, tennis, the sea, theatre, time, tools, trains, travel, video games,
weather, weddings, winter, worry
"""


class SentencePrompt(NamedTuple):
    subject: str
    request: str
    opening: str


def make_prompts(subjects: list[str], count: int, seed: int) -> list[SentencePrompt]:
    """Return `count` prompts. The subjects take turns, in a new order each time round."""
    rng = random.Random(seed)
    starts = [(form, opening) for form, openings in FORMS.items() for opening in openings]
    rng.shuffle(starts)
    turns = (subject for _ in range(count) for subject in rng.sample(subjects, len(subjects)))
    return [
        SentencePrompt(subject, form.format(subject), opening)
        for subject, (form, opening) in zip(turns, islice(cycle(starts), count), strict=False)
    ]


def other_subjects(about: str) -> list[str]:
    """Return the subjects for negatives that share no word with the phrase."""

    def forms(phrase: str) -> set[str]:
        return {form for word in words(phrase) if word not in ("the", "of") for form in inflections(word)}

    subjects = [" ".join(subject.split()) for subject in SUBJECTS.split(",")]
    return [subject for subject in subjects if not forms(subject) & forms(about)]
