"""One TLS connection's failure does not affect the others."""

import asyncio

import pytest
from distributed import Security
from distributed.comm import CommClosedError, connect, listen

from fieldfit.sweep import tls


async def exchange_message_after_failed_write():
    security, accepted = Security.temporary(), asyncio.Queue()
    async with listen(
        "tls://127.0.0.1:0", accepted.put, **security.get_listen_args("scheduler")
    ) as listener:

        async def connect_pair():
            sender = await connect(
                listener.contact_address, **security.get_connection_args("client")
            )
            return sender, await accepted.get()

        (failing, dead), (sender, receiver) = await connect_pair(), await connect_pair()
        try:
            dead.abort()
            with pytest.raises(CommClosedError):
                for _ in range(1000):
                    await failing.write("anyone there?")
            received, _ = await asyncio.gather(receiver.read(), sender.write("still here"))
            return received
        finally:
            for comm in (failing, sender, receiver):
                comm.abort()


def test_a_dead_peer_leaves_the_other_connections_open():
    tls.dask_setup()
    assert asyncio.run(exchange_message_after_failed_write()) == "still here"
