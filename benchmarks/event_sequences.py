"""The tests' random sequences of mistakes and faults, many more of them: `python
benchmarks/event_sequences.py [200]`.
"""

import os
import sys
from pathlib import Path

import pytest

os.environ["RAYDET_SEQUENCES"] = sys.argv[1] if len(sys.argv) > 1 else "200"
sys.exit(pytest.main(["-q", str(Path(__file__).parents[1] / "tests/engine/test_event_sequences.py")]))
