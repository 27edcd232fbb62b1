"""The code in the docs, and the examples, run as a reader would run them."""

import dataclasses
import re
import runpy
import shlex
import shutil
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, clinic_rows, write_table
from PIL import Image

import unswayed as us
from unswayed.aggregators import RULES
from unswayed.experiment.running import COMMANDS
from unswayed.experiment.settings.parsing import flag
from unswayed.poisons import POISONS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run.*?-->\s*)?```(\w+)\n(.*?)```", re.DOTALL)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture
def readers_files(command, digits_run):
    write_table("patients.csv", clinic_rows())
    shutil.copytree(digits_run, "runs/digits")
    for number in range(20):
        folder = Path("photos", "ab"[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20 + number, 30), (200 * (number % 2), number, 9)).save(
            folder / f"{number}.jpg"
        )
    x, y = us.load_data("digits").train.tensors()
    solved = np.linalg.lstsq(x.flatten(1).numpy(), np.eye(10)[y], rcond=0.01)[0]
    torch.save({"1.weight": torch.tensor(solved.T), "1.bias": torch.zeros(10)}, "weights.pt")


@each_page
def test_every_block_runs(page, command, readers_files):
    names = {}
    for skipped, language, text in BLOCK.findall(page.read_text()):
        text = textwrap.dedent(text)
        if skipped:
            continue
        if file := re.match(r"# (\w+\.(py|toml))\n", text):
            Path(file[1]).write_text(text)
            sys.path_importer_cache.clear()
        elif language == "python":
            exec(text, names)
        else:
            for program, *arguments in map(shlex.split, text.strip().splitlines()):
                result = command("", *arguments)
                assert (program, result.code) == ("unswayed", 0), result.err


@each_page
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#]+)[^)]*\)", page.read_text()):
        assert "://" in target or (page.parent / target).exists(), target


def test_flags_in_commands_that_do_not_run_here_exist():
    for command, line in re.findall(r"unswayed (\w+) (.*)", "".join(p.read_text() for p in PAGES)):
        if command in COMMANDS:
            known = {flag(field.name) for field in dataclasses.fields(COMMANDS[command][0])}
            assert set(re.findall(r"--[\w-]+", line.split("`")[0])) <= known | {
                "--recipe",
                "--json",
            }


def test_every_public_name_is_documented():
    text = (ROOT / "docs/reference.md").read_text() + (ROOT / "docs/methods.md").read_text()
    for name in us.__all__:
        assert getattr(us, name) is not None and f"`{name}`" in text
    assert [name for name in (*RULES, *POISONS) if f"`{name}`" not in text] == ["guarded-screening"]


EXAMPLES = {
    "numpy_fedavg": lambda found: found["accuracy"] > 0.85 and not found["result"].kept[-2:].any(),
    "lightning_module": lambda found: found["report"].robust_accuracy > 0.7,
    "audit": lambda found: found["status"] == 3,
    "spreadsheet": lambda found: min(found[run]["accuracy"] for run in ("alone", "together")) > 0.9,
    "theory_constructions": lambda found: Path("theory.png").exists(),
    "quadratic": lambda found: all(values == sorted(values) for values in found["errors"].values()),
    "fine_tune": lambda found: found["result"]["robust_accuracy"] > 0.8,
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples(name, command, monkeypatch):
    # With a built-in model, since tests download nothing.
    monkeypatch.setattr(sys, "argv", [name, "mlp"])
    assert EXAMPLES[name](runpy.run_path(str(ROOT / "examples" / f"{name}.py")))
