"""Grades the exercises of docs/teaching.md, as they are written in the scripts.

pytest -n0 tests/exercises/test_exercises.py -k compute_gae
"""

from importlib import import_module

import pytest
from exercises.grading import grade_function
from exercises.references import EXERCISES


@pytest.mark.parametrize("name", EXERCISES)
def test_solution(name):
    exercise = EXERCISES[name]
    if message := grade_function(getattr(import_module(exercise.module_name), name), exercise):
        pytest.fail(f"{name}: {message}", pytrace=False)
