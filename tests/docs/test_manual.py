"""Every fenced block of the README and the docs is run or checked, and every link leads somewhere.

A page's blocks run in order as one script, beside a cluster of three CPU workers, which stands in for any `hosts=`.
Their folder holds `notes/a.txt` and `photos/a.jpg`.

python    Runs, and prints just what its `# prints ...` comments say, or else the `text` block that follows it.
sh        Runs, unless it matches CANNOT_RUN. Either way the real command line parses its grainflow commands.
console   The same for its `$` lines. The other lines are their output.
text      Output. `...` stands for anything, and after `<!-- numbers vary -->` any number stands for any other.
yaml      Is parsed.
diagram   A picture.
"""

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import click
import pytest
import yaml
from PIL import Image

import grainflow as gf
from grainflow.cli.main import main
from manual import PAGES, ROOT, anchors, blocks, prose
from scripts import script_environment

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

HOSTS = re.compile(r"(?<=gf\.Client\()hosts=\[.*?\]")
CANNOT_RUN = re.compile(
    r"""\b(docker|kubectl|sbatch|srun|ssh|sudo)\b  # needs a service or a privilege
      | \b(uv|pip|apt-get)\b                       # installs, and then runs what test_install.py or a benchmark does
      | \b(head|box1)\b | 0\.0\.0\.0               # is for other hosts
      | \bgrainflow\ (broker|worker|top)\b         # goes on until it is stopped
    """,
    re.VERBOSE,
)
# What comes before grainflow's own arguments. The images' entry point is `grainflow`.
LAUNCHERS = re.compile(
    r"""^(\w+=\S*\ )* (uv\ run\ (--\S+\ \S+\ )* | srun\ (-\S+\ )* | docker\ compose\ exec\ \S+\ )?
          (python\ -m\ )? grainflow\ (?=\S)
      | ^docker\ run\ .*\ grainflow:\w+\ (?=\S)
      | ^docker\ compose\ .*run\ --rm\ \S+\ (?=\S)
    """,
    re.VERBOSE,
)
THE_READERS_FILES = {"your_script.py", "my_job.py"}
NUMBER = r"\d(?:[\d,.]*\d)?(?: (?:µs|ms|s)\b)?"
END_OF_BLOCK = "\0"


def commands(block):
    if block.language == "console":
        return "\n".join(re.findall(r"^\$ (.*)", block.text, re.MULTILINE))
    return block.text if block.language == "sh" else ""


def is_run(block):
    return block.language == "python" or (bool(commands(block)) and not CANNOT_RUN.search(commands(block)))


def as_script(samples):
    """Each sample keeps its line numbers, so a traceback points into the page."""
    lines = []
    for block in samples:
        lines += [""] * (block.line - 1 - len(lines))
        if block.language == "python":
            lines += HOSTS.sub("", block.text).splitlines()
        else:
            lines.append(f"__import__('subprocess').run(['bash', '-ec', {commands(block)!r}], check=True)")
        lines.append(f"print(end={END_OF_BLOCK!r})")
    return "\n".join(lines)


def shown_output(block, following):
    """The text, and whether its numbers vary."""
    if following and following.language == "text":
        return following.text, following.numbers_vary
    if block.language == "console":
        return re.sub(r"^\$ .*\n", "", block.text, flags=re.MULTILINE), block.numbers_vary
    return "\n".join(re.findall(r"# prints (.*)", block.text)), block.numbers_vary


def agrees(printed, shown, numbers_vary=False):
    def plain(text):
        text = re.sub("─+", "─", " ".join(text.split()))  # a table's columns are as wide as their values
        return re.sub(NUMBER, "0", text) if numbers_vary else text

    return bool(re.fullmatch(".*".join(map(re.escape, plain(shown).split("..."))), plain(printed)))


def simple_commands(script):
    for line in script.replace("\\\n", " ").splitlines():
        line = re.sub(r"^export \$\((.*?)\)", r"\1", line)
        yield from re.split(r" (?:&&|\|\||\||;|&)(?: |$)", " ".join(shlex.split(line, comments=True)))


def parse_grainflow(command):
    """The subcommand's name, or None if this is another program. Nothing is run."""
    if not (launcher := LAUNCHERS.match(command)):
        return None
    name, *arguments = command[launcher.end() :].split()
    if name not in main.commands:
        raise click.UsageError(f"grainflow has no command {name}")
    # A command keeps the help option of its first context, which must therefore be as in real use.
    main.commands[name].make_context(name, arguments, click.Context(main, **main.context_settings))
    return name


@pytest.fixture(scope="module")
def cluster():
    with gf.LocalCluster(3, device="cpu") as cluster:
        yield cluster


@pytest.mark.parametrize("page", [page for page in PAGES if any(map(is_run, blocks(page)))], ids=lambda page: page.name)
def test_the_samples_run_and_print_what_the_page_shows(page, cluster, tmp_path):
    every = blocks(page)
    samples = {block: following for block, following in zip(every, [*every[1:], None], strict=True) if is_run(block)}
    (tmp_path / page.name).write_text(as_script(samples))
    for name in "notes", "photos":
        (tmp_path / name).mkdir()
    (tmp_path / "notes/a.txt").write_text("hello")
    Image.new("RGB", (64, 48)).save(tmp_path / "photos/a.jpg")
    environment = script_environment(GRAINFLOW_ADDRESS=cluster.address, PYTHONUTF8="1")
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    done = subprocess.run(
        [sys.executable, "-u", page.name], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=100
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    for (block, following), printed in zip(samples.items(), done.stdout.split(END_OF_BLOCK)[:-1], strict=True):
        assert agrees(printed, *shown_output(block, following)), f"line {block.line} printed:\n{printed}"
    if page.name == "README.md":
        with Image.open(tmp_path / "small/a.jpg") as small:
            assert small.size == (16, 12)


@each_page
def test_no_block_escapes(page):
    assert not re.search(r"```|~~~|<pre|\n\n( {4}|\t)", prose(page)), "a block that is indented or oddly fenced"
    every = blocks(page)
    for before, block in zip([None, *every], every, strict=False):
        where = f"line {block.line}"
        assert block.language in ("python", "sh", "console", "text", "yaml", "diagram"), where
        if block.language == "python":
            compile(block.text, where, "exec")
        elif block.language == "text":
            assert before and block.follows_block and is_run(before), f"{where} is the output of nothing that runs"
        elif block.language == "console":
            assert is_run(block), f"{where} shows output that nothing checks"
        elif block.language == "yaml":
            assert isinstance(yaml.safe_load(block.text), dict), where


@each_page
def test_shell_commands_name_real_flags_files_and_extras(page):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for command in simple_commands("\n".join(map(commands, blocks(page)))):
        is_parsed = parse_grainflow(command)
        assert is_parsed or not re.search(rf"grainflow ({'|'.join(main.commands)})\b", command), command
        for name in set(re.findall(r"[\w./-]+\.(?:py|yaml|sbatch)\b|\./[\w-]+", command)) - THE_READERS_FILES:
            assert (ROOT / name).exists() or (ROOT / "compose" / name).exists(), command
        assert set(re.findall(r"--group (\S+)", command)) <= set(project["dependency-groups"]), command
        extras = re.findall(r"(?:--extra |\.\[)(\w+)", command)
        assert set(extras) <= set(project["project"]["optional-dependencies"]), command


@each_page
def test_every_link_has_its_file_and_heading(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_every_table_has_a_header_and_rows_of_its_width(page):
    for table in re.findall(r"(?:^\|.*\n)+", prose(page), re.MULTILINE):
        header, rule, *rows = table.replace("\\|", "").splitlines()
        assert set(rule) <= set("|- ") and rows, header
        assert [row for row in [rule, *rows] if row.count("|") != header.count("|")] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in prose(PAGES[0])] == []


@pytest.mark.parametrize(
    "command",
    [
        "grainflow serve",
        "A=1 grainflow worker head --gpus 2",
        "uv run --extra cuda13 grainflow worker --memory lots",
        "docker compose run --rm worker demo --fast",
        "docker run --gpus all grainflow:cuda cancel",
    ],
)
def test_a_wrong_command_would_be_caught(command):
    with pytest.raises(click.UsageError):
        parse_grainflow(command)


def test_wrong_output_would_be_caught():
    assert agrees("3.1415\n", "3.14...") and agrees("took  12.5 ms", "took 1 s", numbers_vary=True)
    assert not agrees("3.15", "3.14...") and not agrees("took 2 s", "took 1 s") and not agrees("stray", "")
    assert not agrees("lost 1 s", "took 1 s", numbers_vary=True)
