"""Delayed gradient descent on a quadratic, where the edge of stability is known exactly."""

import cmath
import math

from mini_lib.course.arguments import require_integers


def descend(
    curvature: float, lr: float, delay: int, momentum: float = 0.0, steps: int = 100, start: float = 1.0
) -> list[float]:
    """Return the path of a weight w under SGD on the loss curvature * w^2 / 2.

    Each gradient is `delay` updates old.

    >>> descend(curvature=1, lr=0.5, delay=1, steps=3)
    [1.0, 0.5, 0.0, -0.25]
    """
    require_integers(0, delay=delay, steps=steps)
    path, velocity = [start], 0.0
    for step in range(steps):
        velocity = momentum * velocity + curvature * path[max(0, step - delay)]
        path.append(path[-1] - lr * velocity)
    return path


def stability_edge(delay: int, momentum: float = 0.0) -> float:
    """Return the value of learning rate * curvature below which `descend` converges.

    A path z^t solves the update if lr * curvature = (1 - z)(z - momentum) z^(delay - 1). At the edge it
    neither grows nor shrinks, so z = exp(i angle), at the smallest angle that makes the right side real.

    >>> round(stability_edge(0), 6), round(stability_edge(1), 6), round(stability_edge(0, momentum=0.9), 6)
    (2.0, 1.0, 3.8)
    """
    require_integers(0, delay=delay)
    if not 0 <= momentum < 1:
        raise ValueError(f"momentum must be at least 0 and below 1, not {momentum!r}.")
    low, high = 0.0, math.pi
    for _ in range(50):
        angle = (low + high) / 2
        z = cmath.exp(1j * angle)
        # Summed factor by factor, the phase does not wrap around.
        phase = cmath.phase(1 - z) + cmath.phase(z - momentum) + (delay - 1) * angle
        low, high = (angle, high) if phase < 0 else (low, angle)
    return abs((1 - z) * (z - momentum))
