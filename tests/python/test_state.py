"""The zeroed state buffers: which calls share one, and how much memory they take."""

import ctypes
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DEVICE, integers, python, random_qkv

from flashkiln import _call, _capture, _state, attention

KIB = 1024
needs_emulator = pytest.mark.skipif(DEVICE == "cuda", reason="plays the driver, and reads device memory from the host")


class Driver:
    """Plays the driver's part in a capture, with its rules. `capture` is the current one's id, or None."""

    def __init__(self):
        self.capture, self.mode, self.streams, self.queued, self.zeroed = None, 0, set(), [], 0

    def cuStreamGetCaptureInfo_v2(self, _stream, status, number, *_):
        status._obj.value, number._obj.value = 1, self.capture
        return 0

    def cuThreadExchangeStreamCaptureMode(self, mode):
        self.mode, mode._obj.value = mode._obj.value, self.mode
        return 0

    def cuStreamCreate(self, stream, flags):
        assert flags == 1, "a blocking stream would join the default stream"
        stream._obj.value = 99
        self.streams.add(99)
        return 0

    def cuMemsetD8Async(self, memory, value, size, stream):
        assert stream.value in self.streams
        self.queued.append((memory.value, value.value, size.value))
        return 0

    def cuStreamSynchronize(self, _stream):
        assert self.mode == 2, "waiting ends a capture, unless the mode is relaxed"
        while self.queued:
            self.zeroed += self.queued[-1][2]
            ctypes.memset(*self.queued.pop())
        return 0

    def cuStreamDestroy_v2(self, stream):
        self.streams.remove(stream.value)
        return 0


@pytest.fixture
def _new_pools(monkeypatch):
    monkeypatch.setattr(_state, "_pools", {})
    monkeypatch.setattr(_state, "_by_stream", {})


@pytest.fixture
def driver(monkeypatch, _new_pools):
    played = Driver()
    monkeypatch.setattr(_capture, "_driver", lambda: played)
    monkeypatch.setattr(_state, "_is_capturing", lambda: played.capture is not None)
    yield played
    assert (played.mode, played.streams) == (0, set())


@pytest.fixture
def states(monkeypatch, _new_pools):
    """The address of the state buffer that each call was given."""
    given = []

    def recording(*arguments):
        given.append(_state.state_for(*arguments))
        return given[-1]

    monkeypatch.setattr(_call, "state_for", recording)
    return given


def assert_zero_and_apart(buffers):
    assert all(address and address % 256 == 0 for address, _ in buffers)
    assert all(ctypes.string_at(address, size) == bytes(size) for address, size in buffers)
    assert all(address + size <= later for (address, size), (later, _) in itertools.pairwise(sorted(buffers)))


@needs_emulator
def test_a_graph_of_any_length_takes_one_buffer(driver):
    driver.capture = 1
    (address,) = {_state.state_for(0, 7, size) for size in (16 * KIB, 256, 4 * KIB) * 10_000}
    assert_zero_and_apart([(address, 16 * KIB)])
    assert driver.zeroed == _state.CHUNK_BYTES


@needs_emulator
def test_whatever_may_be_concurrent_has_a_buffer_of_its_own(driver):
    size = 16 * KIB
    with ThreadPoolExecutor(1) as pool:
        addresses = [pool.submit(_state.state_for, 0, 0, size).result(), _state.state_for(0, 0, size)]
    eager = _state.state_for(0, 7, size)
    for driver.capture in range(300):  # each forks from stream 7 to stream 8, and together they need several chunks
        addresses += [_state.state_for(0, stream, size) for stream in (7, 8)]
        assert _state.state_for(0, 7, size) == addresses[-2]
    errors = _state.errors_address(torch.device(DEVICE))
    assert_zero_and_apart([(errors, 4), *((address, size) for address in (eager, *addresses))])
    assert driver.zeroed <= 600 * size
    driver.capture = None
    assert _state.state_for(0, 7, size) == eager


@needs_emulator
@pytest.mark.parametrize("capture", [None, 1], ids=["eager", "captured"])
def test_a_buffer_grows_with_its_plans(driver, capture):
    driver.capture = capture
    buffers = {_state.state_for(0, 7, size): size for size in range(256, 16 * KIB + 1, 256)}
    assert sum(buffers.values()) < 32 * KIB
    huge = _state.CHUNK_BYTES + 256
    assert_zero_and_apart([*buffers.items(), (_state.state_for(0, 7, huge), huge)])


@needs_emulator
def test_endless_graphs_take_bounded_memory_and_leave_eager_calls_theirs(driver, monkeypatch):
    monkeypatch.setattr(_state, "MOST_GRAPH_BYTES", 64 * KIB)
    served = [bool(_state.state_for(0, 7, 16 * KIB)) for driver.capture in range(6)]
    assert served == [True] * 4 + [False] * 2
    driver.capture = None
    assert _state.state_for(0, 7, 16 * KIB)


@needs_emulator
@pytest.mark.parametrize("capture", [None, 1], ids=["eager", "captured"])
def test_a_call_is_right_on_a_full_device_and_gets_a_buffer_later(driver, states, capture, monkeypatch):
    q, k, v = random_qkv(1, 700, dim=16)
    lengths, driver.capture = integers([700]), capture
    with monkeypatch.context() as full:
        full.setattr(_state.library, "fk_device_alloc", lambda *_: 7)
        without = attention(q, k, v, kv_lengths=lengths)
    assert torch.equal(without, attention(q, k, v, kv_lengths=lengths))
    assert [bool(address) for address in states] == [False, True]


def decode_step():
    """Return a call whose keys are split among CTAs, which count their arrivals in the state, and its result."""
    q, k, v = random_qkv(1, 8192, batch=2, heads=4, kv_heads=1)
    lengths = integers([8192, 3000])
    return (lambda: attention(q, k, v, kv_lengths=lengths)), attention(q, k, v, kv_lengths=lengths)


@pytest.mark.gpu
def test_long_graphs_replay_side_by_side(states):
    steps, graphs, results = [decode_step() for _ in range(2)], [], []
    for call, _ in steps:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            results.append([call() for _ in range(4000)])
    assert len(states) > 8000
    assert all(states)
    assert len(set(states)) == 3  # the eager calls', and each graph's
    streams = [torch.cuda.Stream() for _ in graphs]
    torch.cuda.synchronize()
    for graph, stream in [*zip(graphs, streams, strict=True)] * 3:
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    assert all((torch.stack(outs) == wanted).all() for outs, (_, wanted) in zip(results, steps, strict=True))


@pytest.mark.gpu
def test_the_branches_of_a_graph_get_new_memory_during_the_capture(states, monkeypatch):
    monkeypatch.setattr(_state, "CHUNK_BYTES", 256)  # so that each buffer is a new chunk
    steps, results = [decode_step() for _ in range(2)], []
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=(trunk := torch.cuda.Stream())):
        branch = torch.cuda.Stream()
        branch.wait_stream(trunk)
        for (call, _), stream in zip(steps, (trunk, branch), strict=True):
            with torch.cuda.stream(stream):
                results.append([call() for _ in range(100)])
        trunk.wait_stream(branch)
    assert all(states)
    assert len(set(states)) == 3
    for _ in range(3):
        graph.replay()
    assert all((torch.stack(outs) == wanted).all() for outs, (_, wanted) in zip(results, steps, strict=True))


@pytest.mark.gpu
def test_a_graph_that_holds_the_first_call_of_a_process_reports_errors():
    script = """
q, kv, lengths = x(1), x(64), torch.tensor([65], dtype=torch.int32, device="cuda")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    out = flashkiln.attention(q, kv, kv, kv_lengths=lengths)
graph.replay()
print(out.unique().tolist(), bool(flashkiln.cache_errors()))"""
    assert python(script).endswith("[1.0] True\n")
