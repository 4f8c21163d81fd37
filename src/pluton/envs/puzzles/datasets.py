"""Lists the reasoning-gym 0.1.25 datasets that can be graded soundly, and how each is graded.

Its scorers give credit to near misses and to garbage, and some `eval` the reply. So a dataset is
rejected until its scorer has been audited, and a scorer runs only if several answers are correct.
"""

import json
import re
from typing import Any

DEFAULT_DATASETS = (
    *("knights_knaves", "syllogism", "circuit_logic", "family_relationships"),
    *("calendar_arithmetic", "time_intervals"),
    *("list_functions", "arc_1d", "acre", "number_sequence"),
)

# These have one correct answer, so `is_same_answer` grades them and their scorers never run.
EXACT_MATCH_DATASETS = frozenset(
    """ab acre aiw arc_1d arc_agi base_conversion basic_arithmetic bf binary_alternation
    binary_matrix bitwise_arithmetic caesar_cipher calendar_arithmetic chain_sum circuit_logic
    color_cube_rotation count_bits count_primes course_schedule decimal_chain_sum dice
    emoji_mystery family_relationships figlet_font futoshiki game_of_life game_of_life_halting gcd
    gsm_symbolic isomorphic_strings largest_island lcm leg_counting letter_counting letter_jumble
    list_functions mahjong_puzzle manipulate_matrix maze mini_sudoku modulo_grid needle_haystack
    number_filtering number_format number_sequence number_sorting path_star polynomial_equations
    products ransom_note rearc rectangle_count rotate_matrix rotten_oranges self_reference
    sentence_reordering simple_equations simple_geometry spell_backward spiral_matrix
    string_insertion string_manipulation string_splitting string_synthesis sudoku survo syllogism
    tsumego word_sequence_reversal word_sorting zebra_puzzles""".split()  # noqa: SIM905
)
# These scorers only parse the answer, except countdown's, which receives only arithmetic.
SCORER_DATASETS = frozenset(
    """advanced_geometry coin_flip complex_arithmetic countdown cryptarithm decimal_arithmetic
    fraction_simplification graph_color group_anagrams jugs kakurasu knight_swap knights_knaves
    palindrome_generation palindrome_partitioning pool_matrix power_function prime_factorization
    quantum_lock shortest_path sokoban time_intervals tower_of_hanoi
    word_ladder""".split()  # noqa: SIM905
)
SUPPORTED_DATASETS = sorted(EXACT_MATCH_DATASETS | SCORER_DATASETS)

_EXECUTES_REPLY = "its scorer would run the reply as Python"
REJECTION_REASONS = {
    **dict.fromkeys(("intermediate_integration", "simple_integration"), _EXECUTES_REPLY),
    **dict.fromkeys(("n_queens", "polynomial_multiplication", "puzzle24"), _EXECUTES_REPLY),
    **dict.fromkeys(("boxnet", "rubiks_cube", "rush_hour"), "it has no reference answer"),
    "codeio": "it runs programs outside the sandbox",
    "propositional_logic": "its scorer rewards a restated premise",
    "composite": "`tasks` already mixes datasets",
}

# Without letters, dots or quotes nothing can be called, and without `**` no number is huge.
_ARITHMETIC = re.compile(r"(?!.*(?:\*\*|//))[0-9+\-*/() ]{1,200}")
_TOKEN = re.compile(r"\d+\.\d+|\w+|[^\s,'\"\[\]$°`]")
_THOUSANDS = re.compile(r"-?\d{1,3}(?:,\d{3})+(?:\.\d+)?")


def get_reference_answer(task: dict[str, Any], name: str, metadata: dict[str, Any]) -> str:
    if name == "graph_color" and metadata.get("possible_answer"):
        return json.dumps(metadata["possible_answer"])
    return "" if task.get("answer") is None else str(task["answer"]).strip()


def can_use_scorer(name: str, answer: str) -> bool:
    if name == "countdown":
        return bool(_ARITHMETIC.fullmatch(answer))
    if name == "complex_arithmetic":  # its scorer gives `nan` a full score
        return bool(re.fullmatch(r"[0-9.+\-ij ]+", answer))
    # Some scorers read the first of several guesses, or extract their move letters from any prose.
    is_prose = name in ("quantum_lock", "sokoban") and re.search(r"[a-z]{2}", answer)
    return name in SCORER_DATASETS and not is_prose and " or " not in answer


def is_same_answer(answer: str, reference: str) -> bool:
    """Compares, ignoring case, whitespace, quotes, list brackets and trailing decimal zeros."""
    is_number = bool(re.fullmatch(r"-?[\d.]+", reference))
    if is_number and _THOUSANDS.fullmatch(answer):
        answer = answer.replace(",", "")

    def tokenize_lines(text: str) -> list[list[str]]:
        text = text.casefold().removesuffix(".")
        parts = text.splitlines() if "\n" in reference else [text]
        return [
            list(map(_strip_trailing_zeros, tokens))
            for part in parts
            if (tokens := _TOKEN.findall(part))
        ]

    expected_lines = tokenize_lines(reference)
    return tokenize_lines(answer) == expected_lines if expected_lines else answer == reference


def _strip_trailing_zeros(token: str) -> str:
    return token.rstrip("0").removesuffix(".") if "." in token[1:] else token
