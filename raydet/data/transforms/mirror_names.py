"""Tells from their names which keypoints or classes are each other's mirror image."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

Pair = tuple[str, str]

_LEFT_AND_RIGHT = (
    *(("left", "right"), ("links", "rechts"), ("gauche", "droite"), ("izquierda", "derecha")),
    *(("izquierdo", "derecho"), ("左", "右"), ("west", "east"), ("cw", "ccw")),
    *(("clockwise", "counterclockwise"), ("clockwise", "anticlockwise")),
)
_CORNERS = (("tl", "tr"), ("bl", "br"), ("ul", "ur"), ("ll", "lr"), ("lt", "rt"), ("lb", "rb"))
_WHEELS_AND_LEGS = (("fl", "fr"), ("rl", "rr"), ("lf", "rf"), ("lh", "rh"))
_TOP_AND_BOTTOM = (
    ("top", "bottom"),
    ("tl", "bl"),
    ("tr", "br"),
    ("ul", "ll"),
    ("ur", "lr"),
    ("lt", "lb"),
    ("rt", "rb"),
)
_UP_AND_DOWN = (("up", "down"), ("top", "bottom"), ("upward", "downward"), ("north", "south"))
_SIDEWAYS_SYMBOLS = ("bd", "pq", "<>", "()", "[]", "{}", "/\\", "←→")
_UPRIGHT_SYMBOLS = ("bp", "dq", "nu", "MW", "69", "↑↓")


@dataclass(frozen=True)
class Pairing:
    pairs: tuple[Pair, ...]
    doubtful: tuple[str, ...]  # names that a flip may turn into something that we cannot name


def _words(name: str) -> tuple[str, ...]:
    """`forelegL1` has the words foreleg, l and 1."""
    return tuple(word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]", name))


def _paired(names: Sequence[str], words: Sequence[Pair], affixes: Sequence[Pair] = ()) -> dict[str, str]:
    """Partners differ in one of `words`, or in one of `affixes` at the start or the end of a word, as `lhip` does."""
    by_words = {_words(name): name for name in names}
    partners: dict[str, str] = {}
    for spelling, name in by_words.items():
        for place, word in enumerate(spelling):
            others = [second for first, second in words if word == first]
            others += [second + word.removeprefix(first) for first, second in affixes if word.startswith(first)]
            others += [word.removesuffix(first) + second for first, second in affixes if word.endswith(first)]
            for other in others:
                partner = by_words.get((*spelling[:place], other, *spelling[place + 1 :]))
                if partner and not {name, partner} & {*partners, *partners.values()}:
                    partners[name] = partner
    return partners


def _unpaired(names: Sequence[str], partners: dict[str, str]) -> list[str]:
    paired = {*partners, *partners.values()}
    return [name for name in names if name not in paired]


def _with_a_side(names: Sequence[str], words: Sequence[Pair]) -> list[str]:
    sides = {word for pair in words for word in pair}
    return [name for name in names if sides & set(_words(name))]


def left_and_right_keypoints(names: Sequence[str]) -> Pairing:
    """Names that show no sides at all prove nothing, as `0`, `1` and `2` may well have them."""
    words = (*_LEFT_AND_RIGHT, ("l", "r"), *_CORNERS, *_WHEELS_AND_LEGS)
    partners = _paired(names, words, (("left", "right"), ("l", "r")))
    rest = _unpaired(names, partners)
    if not partners and len(names) > 1:
        return Pairing((), tuple(names))
    # `wing1` and `wing2`, or `aile_g` and `aile_d`, may be a pair.
    stems = {name: tuple(word for word in _words(name) if len(word) > 1 and not word.isdigit()) for name in rest}
    counts = Counter(stems.values())
    doubtful = [*_with_a_side(rest, words), *(name for name in rest if counts[stems[name]] > 1)]
    return Pairing(tuple(partners.items()), tuple(dict.fromkeys(doubtful)))


def top_and_bottom_keypoints(names: Sequence[str]) -> tuple[Pair, ...]:
    """For corners, which are named by where they are in the picture."""
    return tuple(_paired(names, _TOP_AND_BOTTOM, (("top", "bottom"),)).items())


def left_and_right_classes(names: Sequence[str]) -> Pairing:
    """A single letter is a side only beside another word: `shoe_l`, but not the `l` of an alphabet."""
    longer = [name for name in names if len(name) > 1]
    partners = _paired(longer, (*_LEFT_AND_RIGHT, ("l", "r")), (("left", "right"),))
    doubtful = _with_a_side(_unpaired(names, partners), _LEFT_AND_RIGHT)
    return Pairing(tuple(partners.items()), (*doubtful, *_symbols(names, _SIDEWAYS_SYMBOLS)))


def up_and_down_classes(names: Sequence[str]) -> Pairing:
    partners = _paired(names, _UP_AND_DOWN, (("up", "down"),))
    doubtful = _with_a_side(_unpaired(names, partners), _UP_AND_DOWN)
    return Pairing(tuple(partners.items()), (*doubtful, *_symbols(names, _UPRIGHT_SYMBOLS)))


def _symbols(names: Sequence[str], pairs: Sequence[str]) -> list[str]:
    """The rest of their alphabet has no mirror image, so these are not swapped either."""
    return [symbol for pair in pairs if set(pair) <= set(names) for symbol in pair]
