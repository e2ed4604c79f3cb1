"""Many launches in one native call. A small kernel reads them from a table, and calls each in turn."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from .isa import Isa
from .jit import I64, Launch, Pointer, Record, Scratch, Value, Variable, call_address, kernel, loop, when
from .jit.kernel import SCRATCH_WORD

# What a kernel may write to its chain's status word. Zero is success.
POOL_FAILURE, BAD_INDEX = 1, 2
# The words at the start of a workspace. The first is the status, and the last two tell of a bad index.
STATUS, INDEX, INDEXED_SIZE = range(3)
# Bytes for those. The block of the running launch follows.
STATUS_BYTES = 64


class Operand(NamedTuple):
    """Among a launch's arguments, it stands for the address of one of its step's operands."""

    number: int


class Step:
    """Launches that share their operands. Equal steps of a graph are one object.

    `words` has the number of launches. For each it then has the address of its code, the number of words in
    its block and of addresses among them, the block, and each address's place and operand.
    """

    def __init__(self, *launches: tuple[Launch, Sequence[Operand | float]]) -> None:
        self._launches = launches  # they own the tables that their blocks point to
        self.words, self.block_bytes, self.scratch_bytes = array("q", [len(launches)]), 0, 0
        for launch, arguments in launches:
            block = launch.block(*(0 if isinstance(each, Operand) else each for each in arguments))
            places = enumerate(arguments, block.first_argument)
            patches = [(place, each.number) for place, each in places if isinstance(each, Operand)]
            self.words.extend((block.entry, len(block.words), len(patches), *block.words))
            self.words.extend(word for patch in patches for word in patch)
            self.block_bytes = max(self.block_bytes, 8 * len(block.words))
            self.scratch_bytes = max(self.scratch_bytes, block.scratch_bytes)
        self.address = self.words.buffer_info()[0]


class Arguments(NamedTuple):
    """Each but `length` is an address. A table has a word for each item."""

    workspace: int
    scratch: int
    buffers: int  # the table of their addresses
    length: int
    steps: int  # the table of their `words`
    first_operands: int  # for each step, its first place in the next two tables
    operand_buffers: int
    operand_offsets: int  # in bytes


@kernel(Arguments)
def run_chain(job: Record, task: Value, scratch: Scratch, isa: Isa) -> None:
    """Run each step, until the status is no longer zero."""
    status, buffers = Pointer(job.workspace, I64), Pointer(job.buffers, I64)
    block = status + STATUS_BYTES // 8
    for number in loop(0, job.length):
        step, first = Pointer(Pointer(job.steps, I64)[number], I64), Pointer(job.first_operands, I64)[number]
        which, offsets = (Pointer(table, I64) + first for table in (job.operand_buffers, job.operand_offsets))
        read = Variable(1)
        for _ in loop(0, step[0]):
            launch = step + read.value
            length, patches = launch[1], launch + (launch[1] + 3)
            with when(status[STATUS] == 0):
                for word in loop(0, length):
                    block[word] = launch[word + 3]
                block[SCRATCH_WORD] = job.scratch
                for patch in loop(0, launch[2] * 2, 2):
                    block[patches[patch]] = buffers[which[patches[patch + 1]]] + offsets[patches[patch + 1]]
                with when(call_address(launch[0], block.llvm) != 0):
                    status[STATUS] = number.like(POOL_FAILURE)
            read.value = read.value + (length + launch[2] * 2 + 3)
