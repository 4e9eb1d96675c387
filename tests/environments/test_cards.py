"""The builds that each card gets, over the stand-in NVML."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace
from packaging.specifiers import SpecifierSet

import grainflow as gf
from cuda_clusters import standin_environment
from grainflow_gpuworker.environments import cards, store
from grainflow_gpuworker.environments.recipes import LIBRARIES, name_of, recipes
from grainflow_protocol.environments.reading import read_env
from standin_device.cards import Card

PAGE = Path(__file__).parents[2] / "docs" / "environments.md"
ROWS = re.findall(r"^\| (.+\)) \| (\d+)\.(\d) \| (\d+)\.(\d) \| (.+) \|$", PAGE.read_text(), re.MULTILINE)
DISCOVER = """
import json, pathlib, re, sys
from grainflow_gpuworker.environments.hosting import target_for
from grainflow_gpuworker.host.discovery import find_slots

table, targets = pathlib.Path(sys.argv[1]), []
for slot, driver in zip(find_slots(needs_cupy=False), sys.argv[2:], strict=True):
    table.write_text(re.sub(r"(?m)^(0.cuda_version 0) .*", rf"\\1 {driver}", table.read_text()))
    targets.append(target_for(slot))
print(json.dumps(targets))
"""


def cell(target, torch):
    recipe = recipes(read_env([torch]), target)[0]
    lines = [
        line.removeprefix("torch") for line in (*recipe.requirements, *recipe.constraints) if name_of(line) == "torch"
    ]
    release = [*SpecifierSet(",".join(lines)).filter(f"2.{minor}" for minor in range(17))][-1]
    (cuda,) = re.findall(r"cupy-cuda(\d+)x", " ".join(recipe.requirements))
    build = f"{release} {recipe.backend}".strip()
    return f"CUDA {cuda}, {f'**{build}**' if recipe.forced else build}"


def test_the_table_of_cards_and_drivers(tmp_path):
    assert len(ROWS) == 10
    machine = [Card(name=name, compute_capability=(int(major), int(minor))) for name, major, minor, *_ in ROWS]
    drivers = [str(1000 * int(row[3]) + 10 * int(row[4])) for row in ROWS]
    variables = standin_environment(tmp_path, cards=machine) | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    command = [sys.executable, "-c", DISCOVER, tmp_path / "standin" / "nvml.txt", *drivers]
    found = json.loads(subprocess.check_output(command, env=os.environ | variables))
    targets = [cards.Target(tuple(cards.Build(*each) for each in builds), is_new) for builds, is_new in found]
    chosen = [" | ".join(cell(each, f"torch{pin}") for pin in ("", "==2.10.0", "==2.16.0")) for each in targets]
    assert chosen == [row[-1] for row in ROWS]


def test_what_was_chosen_for_the_clients_card_is_dropped():
    theirs = [
        "torch==2.10.0+cu130",
        "cupy-cuda13x==14.1.0",
        "nvidia-cublas==13.1",
        "triton==3.6",
        "nvidia-dali-cuda120",
    ]
    spec = read_env([*theirs, "--extra-index-url https://download.pytorch.org/whl/cu130", "grainflow[cuda13]"])
    on_gpu = set(recipes(spec, cards.target_of((12, 0), (12, 8)))[0].requirements)
    on_cpu = set(recipes(spec, cards.CPU)[0].requirements)
    assert on_gpu - on_cpu == {"cupy-cuda12x==14.1.0,>=14", *LIBRARIES[12]}
    assert {line for line in on_cpu if re.search("cu|torch|triton|grainflow", line)} == {"torch==2.10.0", theirs[-1]}


@pytest.mark.parametrize(("card", "driver", "words"), [((3, 7), (12, 0), "needs 5.0"), ((8, 0), (11, 8), "update it")])
def test_a_card_or_driver_that_is_too_old_is_named(card, driver, words):
    with pytest.raises(gf.BuildError, match=words):
        cards.target_of(card, driver)


def test_a_card_that_cannot_run_a_version_gets_the_nearest_and_says_so(wheels, offline):
    for name in ("cuda-toolkit", *LIBRARIES[12][1:]):
        wheels.add(name, "12.6")
    wheels.add("cupy-cuda12x", "14.2.0")
    for torch, vision in ("2.7.1", "0.22.1"), ("2.16.0", "0.31.0"):
        wheels.add("torch", torch, "sample==1.0" if torch == "2.7.1" else "sample")
        wheels.add("torchvision", vision, f"torch=={torch}")
    spec = read_env(["torch==2.16.0", "torchvision==0.31.0", "cupy-cuda13x==13.6.0"])
    spec = replace(spec, constraints=("sample==2.0",), is_copy=True)
    ready = store.provide(spec, cards.target_of((6, 1), (13, 0)))
    assert [note.partition(",")[0] for note in ready.notes] == [
        "has cupy 14.2.0 in place of cupy==13.6.0",
        "has torch 2.7.1 in place of torch==2.16.0",
        "goes without sample==2.0",
    ]
