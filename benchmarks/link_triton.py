"""The kernel that stands for a collective: it moves the bytes within the card, and holds its multiprocessors."""

import triton
import triton.language as tl

BLOCK = tl.constexpr(32768)  # words of 4 bytes. With 32 warps, a program takes most of a multiprocessor's registers.


@triton.jit(do_not_specialize=["first", "count", "nanoseconds"])
def copy_and_hold(table_ptr, first, count, nanoseconds):
    """Carries out `count` rows of the table, which are `links.Copy`s. It ends no sooner than after `nanoseconds`."""
    start = tl.extra.cuda.globaltimer()
    for row in range(first, first + count):
        row_ptr = table_ptr + 6 * row
        target = tl.load(row_ptr)
        source = tl.load(row_ptr + 1)
        words = tl.load(row_ptr + 2) // 16 * 4
        repeats = tl.load(row_ptr + 3)
        target_step = tl.load(row_ptr + 4)
        source_step = tl.load(row_ptr + 5)
        blocks = tl.cdiv(words, BLOCK)
        for item in range(tl.program_id(0), repeats * blocks, tl.num_programs(0)):
            offsets = item % blocks * BLOCK + tl.arange(0, BLOCK)
            source_ptr = tl.multiple_of((source + item // blocks * source_step).to(tl.pointer_type(tl.int32)), 16)
            target_ptr = tl.multiple_of((target + item // blocks * target_step).to(tl.pointer_type(tl.int32)), 16)
            tl.store(target_ptr + offsets, tl.load(source_ptr + offsets, mask=offsets < words), mask=offsets < words)
    while tl.extra.cuda.globaltimer() - start < nanoseconds:
        pass
