import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import unswayed as us
from unswayed.deployment import wire
from unswayed.deployment.quorum import default_tolerance, quorum

SMALL = st.integers(0, 9)
near_misses = st.builds(
    lambda fields, payload: struct.pack("<4sBBIQQ", b"UNSW", *fields) + payload,
    st.tuples(
        st.integers(0, 2), SMALL, SMALL, SMALL | st.integers(0, 2**64 - 1), st.just(0) | SMALL
    ),
    st.binary(max_size=9),
)


def read(frames, size):
    frames, buffer = iter(frames), memoryview(bytearray(size))
    for place, piece in wire.chunks(wire.next_frame(frames), frames, size):
        buffer[place] = piece
    return bytes(buffer)


@settings(max_examples=1500)
@given(st.lists(st.binary(max_size=60) | near_misses, max_size=3), SMALL)
def test_arbitrary_bytes_give_the_message_or_a_clean_refusal(frames, size):
    try:
        data = read(frames, size)
    except (wire.Malformed, EOFError):
        return
    frame = wire.decode(frames[0])
    assert list(wire.encode(frame.kind, frame.round, data)) == frames[:1]


@pytest.mark.parametrize("size", [0, 1, wire.CHUNK, 2 * wire.CHUNK + 5])
def test_messages_of_any_size_arrive_whole(size):
    data = bytes(range(251)) * (size // 251 + 1)
    assert read(wire.encode(wire.Kind.UPDATE, 7, data[:size]), size) == data[:size]


def test_missing_repeated_and_mixed_chunks_are_refused():
    size = 3 * wire.CHUNK
    a, b, c = wire.encode(wire.Kind.UPDATE, 1, bytes(size))
    other = list(wire.encode(wire.Kind.UPDATE, 2, bytes(size)))[1]
    for frames in ([a, c], [a, a, b], [b, c], [a, other, c], [a, b[:-1], c]):
        with pytest.raises(wire.Malformed):
            read(frames, size)


@pytest.mark.parametrize("sites", range(1, 40))
def test_the_default_quorum_outvotes_the_liars_and_does_not_need_them(sites):
    liars = default_tolerance(sites)
    assert 2 * liars < quorum(sites, liars, us.GuardedScreening()) <= sites - liars


def test_the_quorum_rises_to_what_the_rule_needs():
    assert quorum(9, 2, us.Krum(2)) == 7
