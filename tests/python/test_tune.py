"""flashkiln tune, and what its tables do. Nothing here depends on which candidate is the fastest."""

import csv
import os
import pty
import re
import signal
import subprocess

import pytest
from support import BUILD, DEVICE, NO_EMULATOR, ROOT, RUNNING_MEANS, command, edit, full_disk, python, run, write_spec

SIZES = ("--batch", 1, "--heads", 1, "--q-len", 8)
KIND = 'dtype = "bf16", head_dim = 16'
HEADER = "dtype\thead_dim\tmask\theads\tbatch\tq_len\tkv_len\tvariant\n"
ODD = "fwd-bf16-d128-causal.sm90a.wgmma-q64-kv16-s2"  # no default, and never estimated to be the fastest
ODD_ROW = f"bf16\t128\tcausal\t1\t1\t8\t8\t{ODD}\n"  # for the problem of the C examples


def rows(table):
    return list(csv.DictReader((line for line in table.read_text().splitlines() if line[0] != "#"), delimiter="\t"))


def samples(output):
    return tuple(map(int, re.search(r"(\d+) new samples and (\d+) from before", output).groups()))


@pytest.fixture
def spec(tmp_path):
    return write_spec(tmp_path, KIND + ", tile = { q = 64, kv = { 16, 32 } }, stages = 2")


@pytest.mark.parametrize("target", ["sm_61", "sm_75", "sm_80", "sm_86", "sm_90a", "sm_120"])
def test_each_family_proposes_at_least_24_candidates(target, tmp_path):
    spec = write_spec(tmp_path, 'dtype = "fp16", head_dim = 128')
    assert command("generate", spec, "-o", tmp_path / "out", "--target", target, "--candidates").count(".cu\n") >= 24


def test_a_search_writes_a_table_that_new_processes_find(spec, tmp_path):
    env = {"XDG_DATA_HOME": str(tmp_path / "data é")}
    table = tmp_path / "data é" / "flashkiln" / "my gpu.tsv"
    output = command("tune", spec, *SIZES, "-o", table, "--fresh")
    (row,) = rows(table)
    assert "6 candidates" in output  # the spec's two, and four defaults
    assert len(re.findall(r"^[* ] wgmma\S+ +[#\u2588 ]+ [\d.]+ us", output, re.MULTILINE)) == 6
    assert (row["dtype"], row["head_dim"], row["q_len"], row["kv_len"]) == ("bf16", "16", "8", "8")
    assert float(row["microseconds"]) <= float(row["default_microseconds"])
    log = python("flashkiln.attention(x(), x(), x())", env=env | {"FLASHKILN_LOG": "1"})
    assert re.search(rf"planned {row['variant']} .*a tuning row names it for this problem", log)


def test_a_row_steers_the_jit_bundles_and_explain(tmp_path):
    table = tmp_path / "t.tsv"
    table.write_text(HEADER + ODD_ROW + ODD_ROW.replace("kv16", "kv17").replace("\t8\t", "\t9\t"))
    from_jit, from_bundle = BUILD / "bin" / "example_from_jit", BUILD / "bin" / "example_from_bundle"
    assert ODD not in run(from_jit)
    assert run(from_jit, env={"FLASHKILN_TUNING": str(table)}).endswith(f"{ODD} {RUNNING_MEANS}")

    spec = write_spec(tmp_path, 'dtype = "bf16", head_dim = 128, mask = "causal"')
    command("generate", spec, "-o", tmp_path / "folder", "--tuning", table)
    assert "tuning row" in command("build", tmp_path / "folder", "-o", tmp_path / "a.fkb")
    assert run(from_bundle, tmp_path / "a.fkb").endswith(f"{ODD} {RUNNING_MEANS}")
    problem = "--target", "h100", "--dtype", "bf16", "--head-dim", 128, "--mask", "causal", *SIZES
    assert re.search(rf"{ODD} +chosen: a tuning row", command("explain", tmp_path / "a.fkb", *problem))
    assert ODD not in command("explain", *problem, "--tuning", table, "--target", "a100")


def test_a_bad_table_is_an_error_if_it_was_named_and_else_a_warning(tmp_path):
    table = tmp_path / "flashkiln" / "t.tsv"
    table.parent.mkdir()
    table.write_text((HEADER + ODD_ROW).replace("\t", ";"))
    example, cause = BUILD / "bin" / "example_from_jit", "t.tsv:1: this line is separated by semicolons"
    assert cause in run(example, status=1, env={"FLASHKILN_TUNING": str(table)})
    output = run(example, env={"XDG_DATA_HOME": str(tmp_path)})
    assert cause in output
    assert output.endswith(RUNNING_MEANS)


def test_candidates_built_without_a_gpu_are_tuned_for_recorded_problems(spec, tmp_path):
    record, table = tmp_path / "used.tsv", tmp_path / "t.tsv"
    python("for n in (9, 70): flashkiln.attention(x(n), x(), x())", env={"FLASHKILN_RECORD": str(record)})
    command("build", spec, "--candidates", "-o", tmp_path / "c.fkb", env=NO_EMULATOR)
    table.write_text("# my note\n" + HEADER + ODD_ROW)
    output = command("tune", tmp_path / "c.fkb", "--problems", record, "-o", table, env={"FLASHKILN_NVRTC": "/nowhere"})
    assert "Tuned 2 of 2" in output
    assert [(row["head_dim"], row["q_len"]) for row in rows(table)] == [("128", "8"), ("16", "9"), ("16", "70")]
    assert "# my note" in table.read_text()


def test_a_search_survives_candidates_that_hang_fault_are_wrong_or_do_not_compile(tmp_path):
    spec = write_spec(tmp_path, KIND + ", tile = { q = 64, kv = { 16, 32, 48, 64, 80 } }, stages = 2")
    command("generate", spec, "-o", tmp_path / "c")
    start = "  if (warp < 4) {"
    timeout = 10 if DEVICE == "cuda" else 3  # other tests share a GPU
    hang = "  for (;;) *reinterpret_cast<volatile int*>(&shared) = 0;\n"  # CUDA's compilers delete an empty loop
    faults = {
        16: (start, hang + start, f"did not finish in {timeout} s"),
        32: (start, "  *reinterpret_cast<volatile int*>(64) = 0;\n" + start, "worker process ended|CUDA_ERROR"),
        48: ("v, 0, adds)", "v, 0, false)", "O is"),
        64: (start, "  not C++;\n" + start, "does not compile"),
    }
    for kv, (old, new, _) in faults.items():
        edit(tmp_path / "c" / f"fwd-bf16-d16-none.sm90a.wgmma-q64-kv{kv}-s2.cu", old, new)
    output = command("tune", tmp_path / "c", *SIZES, "-o", tmp_path / "t.tsv", "--timeout", timeout, "--budget", 500)
    for kv, (*_, reason) in faults.items():
        assert re.search(rf"dropped \S+-kv{kv}-s2: .*({reason})", output)
    assert "-kv80-" in rows(tmp_path / "t.tsv")[0]["variant"]


def test_an_interrupted_search_keeps_its_table_and_resumes(spec, tmp_path):
    table, problems = tmp_path / "t.tsv", tmp_path / "problems.tsv"
    problems.write_text(HEADER + "".join(f"bf16\t16\tnone\t1\t1\t{n}\t300\t\n" for n in range(300, 308)))
    arguments, env = (
        ("tune", spec, "--problems", problems, "-o", table),
        {"FLASHKILN_CACHE_DIR": str(tmp_path / "cache")},
    )
    with subprocess.Popen(
        [BUILD / "bin" / "flashkiln", *arguments], env=os.environ | env, stdout=subprocess.PIPE
    ) as tuner:
        wins = (line for line in tuner.stdout if b" wins" in line)
        next(wins), next(wins)
        tuner.send_signal(signal.SIGKILL)
    first = rows(table)[0]
    new, old = samples(command(*arguments, env=env))
    assert old >= 2 * 3
    assert new > 0
    assert (len(rows(table)), rows(table)[0]) == (8, first)
    assert samples(command(*arguments, env=env)) == (0, new + old)

    whole = table.read_bytes()
    assert "cannot write" in command(*arguments, status=1, env=env, **full_disk())
    assert table.read_bytes() == whole


def test_a_spent_budget_stops_the_search_and_a_terminal_shows_progress(spec, tmp_path):
    problems = tmp_path / "problems.tsv"
    problems.write_text(HEADER + "".join(f"bf16\t16\tnone\t1\t1\t{n}\t900\t\n" for n in range(900, 1900)))
    screen, terminal = pty.openpty()
    arguments = [
        BUILD / "bin" / "flashkiln",
        "tune",
        spec,
        "--problems",
        problems,
        "-o",
        tmp_path / "t.tsv",
        "--budget=2",
    ]
    with subprocess.Popen(arguments, stdout=terminal, stderr=terminal):
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):  # as a terminal ends  # noqa: PT012
            while True:
                shown += os.read(screen, 1 << 16)
    os.close(screen)
    assert re.search(rb"\] +\d+% \d+ s, problem 1 of 1000", shown)
    assert b"The budget is spent" in shown


def test_what_is_not_a_table_is_not_overwritten(spec):
    text = spec.read_text()
    assert "the output exists, and is not a table" in command("tune", spec, *SIZES, "-o", spec, status=2)
    assert spec.read_text() == text
    assert "its dtype is not the one" in command("tune", spec, "--dtype", "fp16", "-o", spec.parent / "t", status=2)


def test_a_gain_below_the_least_leaves_the_default(spec, tmp_path):
    command("tune", spec, *SIZES, "-o", tmp_path / "t.tsv", "--least-gain", 100000)
    (row,) = rows(tmp_path / "t.tsv")
    assert row["microseconds"] == row["default_microseconds"]


def test_the_shipped_tables_overrule_a_default_only_by_a_clear_gain():
    shipped = [row for table in (ROOT / "specs" / "tuning").glob("*.tsv") for row in rows(table)]
    gains = [float(row["default_microseconds"]) / float(row["microseconds"]) for row in shipped]
    assert gains
    assert [gain for gain in gains if 1 < gain < 1.03] == [], "tune them with --least-gain 3"


def test_the_shipped_tables_hold_no_shape_that_stands_for_untuned_models():
    def shapes(table):
        return {tuple(row[name] for name in ("batch", "q_len", "kv_len", "heads", "kv_heads")) for row in table}

    models = shapes(csv.DictReader((ROOT / "benchmarks" / "models.csv").read_text().splitlines()))
    tuned = shapes(row for table in (ROOT / "specs" / "tuning").glob("*.tsv") for row in rows(table))
    assert len(models) == 20
    assert tuned
    assert not models & tuned
