"""Finds the rollouts that never start: no old pod may go first, and no new one fits beside them."""

from collections.abc import Callable, Collection

from cluster.simulate.simulation import Simulation


def stuck(
    finished: Simulation, simulate: Callable[[Collection[str]], Simulation]
) -> dict[str, str]:
    """Each such Deployment's first new pod, and why it would not run.

    `simulate` holds the given Deployments at that first step. One that gets past it finishes,
    which may make room for another.
    """
    held = set(finished.inventory.surges)
    while held:
        simulation = simulate(held)
        pending, firsts = set(simulation.pending()), simulation.inventory.surges
        blocked = {key: pod for key in sorted(held) if (pod := firsts.get(key, "")) in pending}
        if len(blocked) == len(held):
            return {
                pod: f"the rollout of {key} may stop no old pod before this one runs beside them: "
                + simulation.outcomes[pod].message.removesuffix(".")
                for key, pod in blocked.items()
            }
        held = set(blocked)
    return {}
