"""The plan in a state machine, checked against books that the test keeps for itself."""

from dataclasses import dataclass, field
from itertools import count

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from gpuselect._base.records import ClaimRecord, Command, Process, Requirements, Waiter
from gpuselect._base.units import Percent
from gpuselect._devices.gpu import Gpu, GpuProcess
from gpuselect._scheduling.load import Owner
from gpuselect._scheduling.plan import Start, make_plan
from tests.scheduling.snapshots import snapshot
from tests.support import GIB

SIZES = {"A": 24 * GIB, "B": 24 * GIB, "C": 48 * GIB}
STRANGER = 1
any_of = st.integers(0, 99)


@dataclass
class Job:
    pid: int
    gpu_count: int
    allowed: tuple[str, ...]
    memory: int | None
    stopped: bool = False
    budgets: dict = field(default_factory=dict)
    allocated: int = 0

    def claim(self):
        budgets = tuple(self.budgets.values()) if self.memory else None
        holder = Command(Process(self.pid, 0, ""))
        return ClaimRecord(str(self.pid), 0, holder, tuple(self.budgets), budgets)

    def waiter(self):
        threshold = None if self.memory else Percent(50)
        requires = Requirements(self.gpu_count, self.allowed, self.memory, threshold=threshold)
        process = Process(self.pid, 0, "")
        return Waiter(str(self.pid), 0, self.pid, process, requires, is_stopped=self.stopped)


class Node(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pids = count(STRANGER + 1)
        self.holders, self.queue = [], []
        self.strangers = dict.fromkeys(SIZES, 0)

    def on(self, uuid):
        return [job for job in self.holders if uuid in job.budgets]

    def snapshot(self):
        gpus = {}
        for index, (uuid, size) in enumerate(SIZES.items()):
            used = {job.pid: job.allocated for job in self.on(uuid)}
            used[STRANGER] = self.strangers[uuid]
            gpus[uuid] = Gpu(
                index=index,
                uuid=uuid,
                name="",
                memory_total=size,
                memory_reserved=0,
                memory_free=max(0, size - sum(used.values())),
                processes=tuple(GpuProcess(pid, size) for pid, size in used.items() if size),
            )
        claims = [job.claim() for job in self.holders]
        owners = {each.process.pid: Owner(each.process, frozenset([each.id])) for each in claims}
        owners[STRANGER] = Owner(Process(STRANGER, 0, ""))
        waiters = [job.waiter() for job in self.queue]
        return snapshot(gpus.values(), claims, waiters)._replace(owners=owners)

    def could_use(self, job):
        """The GPUs that it would get with no claim in its way; none, if those are too few."""
        room = {uuid: SIZES[uuid] - self.strangers[uuid] for uuid in job.allowed}
        usable = {uuid for uuid in room if room[uuid] >= (job.memory or SIZES[uuid] // 2)}
        clean = {uuid for uuid in job.allowed if self.strangers[uuid] <= GIB}
        if not job.memory and len(clean) >= job.gpu_count:
            usable &= clean
        return usable if len(usable) >= job.gpu_count else set()

    def has_room(self, job, uuid):
        others = self.on(uuid)
        if not job.memory or any(not each.memory for each in others):
            return not others
        spoken_for = sum(max(each.memory, each.allocated) for each in others)
        return job.memory + spoken_for + self.strangers[uuid] <= SIZES[uuid]

    def serve(self, last):
        """Check the plan for the queue up to this job, and start those that it starts."""
        verdicts, held_back = make_plan(self.snapshot()).verdicts, set()
        for job in self.queue[: self.queue.index(last) + 1]:
            verdict = verdicts[str(job.pid)]
            due = {uuid for uuid in self.could_use(job) if self.has_room(job, uuid)} - held_back
            assert isinstance(verdict, Start) == (len(due) >= job.gpu_count and not job.stopped)
            if isinstance(verdict, Start):
                assert {each.gpu.uuid for each in verdict.candidates} == due
                job.budgets = {uuid: verdict.claim.budget(uuid) or 0 for uuid in verdict.claim.gpus}
                self.queue.remove(job)
                self.holders.append(job)
            elif not job.stopped:
                held_back |= self.could_use(job)

    @rule(
        gpu_count=st.integers(1, 3),
        allowed=st.sampled_from(["ABC", "ABC", "AB", "A", "C"]),
        gib=st.sampled_from([0, 0, 4, 10, 20, 40]),
    )
    def a_job_arrives(self, gpu_count, allowed, gib):
        if fitting := tuple(uuid for uuid in allowed if SIZES[uuid] >= gib * GIB):
            job = Job(next(self.pids), min(gpu_count, len(fitting)), fitting, gib * GIB or None)
            self.queue.append(job)
            self.serve(job)

    @precondition(lambda self: self.queue)
    @rule(which=any_of, event=st.sampled_from(["looks", "looks", "is stopped", "is killed"]))
    def a_waiter(self, which, event):
        job = self.queue[which % len(self.queue)]
        job.stopped = event == "is stopped"
        if event == "looks":
            self.serve(job)
        elif event == "is killed":
            self.queue.remove(job)

    @precondition(lambda self: self.holders)
    @rule(which=any_of)
    def a_holder_ends(self, which):
        del self.holders[which % len(self.holders)]

    @precondition(lambda self: self.holders)
    @rule(which=any_of, part=st.sampled_from([0.0, 0.5, 1.0, 1.5]))
    def a_holder_allocates(self, which, part):
        job = self.holders[which % len(self.holders)]
        job.allocated = int(part * (job.memory or 10 * GIB))

    @rule(uuid=st.sampled_from(list(SIZES)), gib=st.sampled_from([0, 3, 15]))
    def a_stranger_allocates(self, uuid, gib):
        self.strangers[uuid] = gib * GIB

    @invariant()
    def exclusive_claims_never_overlap(self):
        for uuid in SIZES:
            assert len(self.on(uuid)) <= 1 or all(job.memory for job in self.on(uuid))

    @invariant()
    def budgets_never_exceed_the_card(self):
        for uuid, size in SIZES.items():
            assert sum(job.budgets[uuid] for job in self.on(uuid)) <= size

    @invariant()
    def sets_are_whole(self):
        for job in self.holders:
            assert list(job.budgets.values()) == [job.memory or 0] * job.gpu_count

    def teardown(self):
        """Every waiter is served: each time the holders end, at least the first one starts."""
        self.strangers = dict.fromkeys(SIZES, 0)
        for job in self.queue:
            job.stopped = False
        while self.queue:
            self.holders, first = [], self.queue[0]
            self.serve(self.queue[-1])
            assert first in self.holders


TestNode = Node.TestCase
TestNode.settings = settings(max_examples=60, stateful_step_count=50)
