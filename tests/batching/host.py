"""One of two processes in a job on loopback. Arguments: the port and this process's number."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxfit as jf
from tests.batching.decays import TIMES, decays, fit


def main(port, number):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, number, coordinator_bind_address=address, heartbeat_timeout_seconds=10
    )
    mesh = jax.make_mesh((4,), ("fits",))
    batched = jf.batch(fit, in_axes=(None, 0), mesh=mesh)
    whole = batched(TIMES, decays(7)[1]).check()

    own = np.split(decays(8)[1], 2)[number]
    sharding = jax.NamedSharding(mesh, jax.P("fits"))
    spread = batched(TIMES, jax.make_array_from_process_local_data(sharding, own))
    repr(spread)  # printing must not need the other process
    local = np.concatenate([shard.data for shard in spread.value.addressable_shards])
    add_shared = jf.batch(
        lambda a, b, y: jnp.nansum(a) + jnp.isnan(b) + y, in_axes=(None, None, 0), mesh=mesh
    )
    for shared in np.array([1, np.nan]), jnp.array([1, np.nan]):
        np.testing.assert_array_equal(add_shared(shared, np.nan, np.arange(4.0)), [2, 3, 4, 5])
    print("answers", json.dumps([whole.value.tolist(), local.tolist()]), flush=True)
    while True:
        batched(TIMES, decays(7)[1])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
