"""The examples of the README and of docs/, at small sizes; their links; and the chart."""

import os
import re
import runpy
import shutil

import pytest
import torch
from support import BUILD, DEVICE, ROOT, assert_accurate, command, edit, integers, randn, run

import flashkiln

PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
TESTED_ELSEWHERE = {"install.md", "c.md", "pytorch.md", "transformers.md", "flash-attn.md", "context-parallel.md"}
TESTED_ELSEWHERE |= {"diffusers.md", "hub.md", "tuning-inside.md", "vllm.md"}

# Lines that install, or need a GPU's own tools or speed.
CANNOT_RUN = re.compile(
    r"^(sudo |pip install |compute-sanitizer |.*benchmarks/(scoreboard|workloads|chart)\.py\b).*\n", re.MULTILINE
)

# Small sizes; and since each kind of kernel must be compiled, the examples are brought to share a few.
SMALLER = {
    'device="cuda"': f'device="{DEVICE}"',
    "2, 4096, 16, 128": "1, 64, 1, 64",
    "for d in (64, 128)": "for d in (64,)",
    "--head-dim 128": "--head-dim 16",
    "--batch 2 --q-len 3000": "--batch 1 --heads 1 --q-len 8",
    "--head-dim 64 --batch 2": "--head-dim 16 --batch 1 --heads 1 --q-len 8",
    "head_dim = 128": "head_dim = 16",
    '{ "none", "causal" }': '"causal"',
    "d128-none.sm90a.wgmma-q128-kv128-s2": "d16-causal.sm90a.wgmma-q192-kv128-s3",
    # A program that plans one problem, and starts sooner than PyTorch.
    "python my_app.py": "flashkiln bench --dtype bf16 --head-dim 16 --mask causal --batch 1 --heads 1 --q-len 8",
    "flashkiln check ": "flashkiln check --quick ",
    "tune specs/demo.lua": "tune specs/demo.lua --batch 1 --heads 1 --q-len 8",
}


def shrink(text):
    for large, small in SMALLER.items():
        text = text.replace(large, small)
    return text


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def script(page):
    return CANNOT_RUN.sub("", "".join(examples(page, "sh")))


def pages_with(language):
    return [page for page in PAGES if page not in TESTED_ELSEWHERE and examples(page, language)]


def given_to(page):
    """What a page's Python takes for granted."""
    q, k, v = randn(3, 1, 64, 1, 64)
    given = {"torch": torch, "flashkiln": flashkiln, "q": q, "k": k, "v": v}
    if page == "python.md":
        given |= dict(zip(("slopes", "sinks"), randn(2, 1, dtype=torch.float32), strict=True))
        given |= dict(zip(("d_q", "d_k_part", "d_v_part"), torch.zeros(3, *q.shape, device=DEVICE), strict=True))
        given |= {"starts": integers([0, 20, 64]), "buffer": torch.empty_like(q), "k_part": k, "v_part": v, "d_out": q}
    if page == "masks.md":
        visible = torch.ones(1, 1, 64, 64, dtype=torch.bool, device=DEVICE).tril()
        given |= {"visible": visible, "layout": visible[..., :1, :1], "pair_bias": randn(1, 1, 64, 64)}
        given |= {"q_len": 64, "kv_len": 64}
    if page == "block-sparse.md":
        given["key_lengths"] = integers([[50]])
    if page == "functions.md":
        given |= dict(zip(("query", "key", "value"), randn(3, 1, 1, 64, 64), strict=True))
        given |= {"document": integers([[0] * 20 + [1] * 44]), "table": randn(1, 257)}
    if page == "serving.md":
        given |= dict(zip(("k_cache", "v_cache"), randn(2, 8, 16, 1, 64), strict=True))
        given |= dict(zip(("cos", "sin"), randn(2, 128, 32), strict=True))
        given |= {"lengths": integers([64]), "table": integers([range(8)]), "starts": integers([0, 64])}
    if page == "latent.md":
        given |= {"q": randn(1, 2, 4, 576), "cache": randn(8, 16, 1, 576), "new_k": randn(3, 1, 576)}
        given |= {"lengths": integers([64]), "table": integers([range(8)]), "slots": integers([0, 1, 2])}
        given["indices"] = integers([[[0, 2], [1, -1]]])
    return given


@pytest.fixture
def jit_allowed_again():
    yield
    flashkiln.allow_jit(True)


@pytest.mark.usefixtures("jit_allowed_again")
@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples(page):
    names = given_to(page)
    for example in examples(page, "python"):
        exec(compile(shrink(example), page, "exec"), names)
    out, q, k, v = (names[name] for name in ("out", "q", "k", "v"))
    assert out.isfinite().all()
    assert out.any()
    if page == "README.md":
        assert_accurate(out, q, k, v, offset=0)


@pytest.mark.parametrize("page", pages_with("lua"))
def test_lua_examples(page, tmp_path):
    for example in examples(page, "lua"):
        (tmp_path / "a.lua").write_text(example)
        if "attention" in example:
            assert ".cu\n" in command("generate", tmp_path / "a.lua", "-o", tmp_path / "out")
        elif "-- mine.lua" not in example:  # which needs the guide's edits, as test_new_gpu.py makes them
            assert re.search(r'name = "(\w+)"', example)[1] in command("targets", tmp_path / "a.lua")


@pytest.fixture(scope="module")
def few_candidates(tmp_path_factory):
    """Overrides under which a search has only the defaults to compile."""
    folder = tmp_path_factory.mktemp("overrides")
    command("templates", "-o", folder)
    for path in ("families/wgmma/forward.lua", "families/warp/schedule.lua"):
        edit(folder / "templates" / path, "return tilings", "return {}")
    return folder


@pytest.mark.parametrize("page", [page for page in pages_with("sh") if script(page)])
def test_shell_examples(page, few_candidates, tmp_path):
    (tmp_path / "build").symlink_to(BUILD)
    (tmp_path / "specs").mkdir()
    (tmp_path / "specs" / "demo.lua").write_text(shrink((ROOT / "specs" / "demo.lua").read_text()))
    for example in examples("README.md", "lua") + examples("new-gpu.md", "lua"):
        (tmp_path / re.match(r"-- (\S+)", example)[1]).write_text(shrink(example))
    (tmp_path / "tuned.tsv").write_text("dtype\thead_dim\theads\tbatch\tq_len\tkv_len\tvariant\n")
    env = {
        "PATH": f"{BUILD / 'bin'}:{os.environ['PATH']}",
        "FLASHKILN_EMULATE": "sm_90a",
        "FLASHKILN_OVERRIDES": str(few_candidates),
        "FLASHKILN_TUNING": str(tmp_path / "tuned.tsv"),  # the emulator's times need a place of their own
    }
    text = shrink(script(page))
    if not shutil.which("nvcc"):
        text = text.replace("nvcc -cubin -arch=sm_90a", "ls")
    output = run("bash", "-euc", text, env=env, cwd=tmp_path)
    assert "fwd-" in output
    assert all((tmp_path / written).exists() for written in re.findall(r" -o (\S+)", text))


def test_every_page_is_linked_and_every_link_leads_somewhere():
    assert all(f"(docs/{page})" in PAGES["README.md"].read_text() for page in PAGES.keys() - {"README.md"})
    for page in PAGES.values():
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE) if anchor else [""]
            assert anchor in (re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles), page.name


def test_the_chart_has_the_recorded_figures():
    suites = runpy.run_path(str(ROOT / "benchmarks" / "chart.py"))["read_suites"](PAGES["performance.md"])
    drawn = re.findall(r">(\d\.\d{3}x)<", (ROOT / "docs" / "scoreboard.svg").read_text())
    pairs = list(zip(drawn[::2], drawn[1::2], strict=True))
    assert pairs[: len(suites)] == [(suite.mean, suite.worst) for suite in suites], "run benchmarks/chart.py"
    for mean, worst in pairs[len(suites) :]:  # the suites of workloads.py
        assert f"| {mean} | {worst} |" in PAGES["performance.md"].read_text()
