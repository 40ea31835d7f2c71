"""The search for smallest perturbations: ascents in balls whose radii follow the boundary.

Each image–class pair has a radius of its own. Every step moves it towards the linear estimate of
the boundary's distance, by at most a shrinking share, and climbs the pair's margin.
"""

import torch
from torch import Tensor

from gccs_plugin.threat_models.ascent import running_mean
from gccs_plugin.threat_models.norms import Ball

from .aim import Aim
from .gradient_source import GradientSource
from .mixing import MIXED_AT_ONCE, best_mixture
from .nearest import NearestExamples, per_image
from .schedule import RadiusRound, Start

_MIXING_SHARES, _MOST_MIXINGS = (0.97, 0.994), 6
_LEAST_SHARE = 0.002
_OVERSHOOT = 0.1  # Of the allowed share, so that the points end up just across the boundary.
_FIRST_RADIUS = 0.1  # At most, as a share of the distance from black to white.


class ShrinkingBalls:
    SAVED = ("estimates",)

    def __init__(self, nearest: NearestExamples, source: GradientSource) -> None:
        self.nearest, self.plain_source = nearest, source
        self.model, self.norm = nearest.model, nearest.norm
        self.estimates = torch.full_like(self.model.competitor_margins, torch.inf)
        self.diameter = self.norm.diameter(self.model.x[0].numel())

    def estimate_scale(self, planned: RadiusRound) -> None:
        """Against the best competing class and with plain gradients, to learn the scale."""
        for rows in self.nearest.pools(self.nearest.rows()):
            radii = self.nearest.distances[rows]
            found = self._run(
                rows, self.model.aim[rows], radii, "clean", planned, self.plain_source
            )
            self.estimates[rows] = found[:, None]

    def try_each_class(self, planned: RadiusRound) -> None:
        classes = torch.arange(min(planned.classes, self.estimates.shape[1]))
        rows, ranks = torch.cartesian_prod(self.nearest.rows(), classes).T
        self.estimates[:, len(classes) :] = torch.inf
        self.estimates[rows, ranks] = self._run_pairs(rows, ranks, planned)

    def restart_nearest_classes(self, planned: RadiusRound) -> None:
        rows = self.nearest.rows()
        order = self.estimates[rows].argsort(dim=1, stable=True)
        ranks = order[:, torch.arange(planned.classes) % order.shape[1]].flatten()
        self._run_pairs(rows.repeat_interleave(planned.classes), ranks, planned)

    def refine(self, planned: RadiusRound) -> None:
        """From each image's nearest example, or from the image if it has none yet."""
        nearest, source = self.nearest, self._smoothed()
        for rows in nearest.pools(nearest.rows()):
            is_found = nearest.distances[rows].isfinite()
            estimate, rank = self.estimates[rows].min(dim=1)
            classes = nearest.predictions[rows].where(is_found, self.model.competitors[rows, rank])
            radii = nearest.distances[rows].where(is_found, 2 * estimate)
            self._run(rows, self.model.aim[rows].towards(classes), radii, "worst", planned, source)
        if self.model.aim.is_targeted:
            self._mix()

    def _mix(self) -> None:
        """Try for a little less than each distance, and less again while that works."""
        nearest = self.nearest
        for share in _MIXING_SHARES:
            rows = nearest.rows()
            rows = rows[nearest.distances[rows].isfinite()]
            for _ in range(_MOST_MIXINGS):
                before = nearest.distances[rows]
                for pool in rows.split(MIXED_AT_ONCE) if len(rows) else ():
                    clean, aim = self.model.images(pool), self.model.aim[pool]
                    ball = Ball(clean, per_image(share * nearest.distances[pool], clean), self.norm)
                    start = ball.project(nearest.on_device(pool))
                    points = best_mixture(self.plain_source, ball, start, aim)
                    nearest.record(pool, clean, points, self.model.scores(points))
                rows = rows[nearest.distances[rows] < before]

    def _smoothed(self) -> GradientSource:
        rows = self.nearest.rows()
        if not len(rows):
            return self.plain_source
        scales = self.nearest.distances[rows].minimum(self.estimates[rows].amin(dim=1))
        return self.plain_source.smoothed_for(self.norm, float(self._allowed(scales).median()))

    def _run_pairs(self, rows: Tensor, ranks: Tensor, planned: RadiusRound) -> Tensor:
        aim = self.model.aim[rows].towards(self.model.competitors[rows, ranks])
        radii = self.estimates[rows, ranks].minimum(self.nearest.distances[rows])
        source, found = self._smoothed(), torch.zeros(len(rows))
        for pool in self.nearest.pools(torch.arange(len(rows))):
            found[pool] = self._run(rows[pool], aim[pool], radii[pool], "random", planned, source)
        return found

    def _run(
        self,
        rows: Tensor,
        aim: Aim,
        radii: Tensor,
        start: Start,
        planned: RadiusRound,
        source: GradientSource,
    ) -> Tensor:
        """Return the least estimate of each pair's distance."""
        norm, clean = self.norm, self.model.images(rows)
        schedule = planned.schedule
        radii = self._allowed(torch.ones_like(radii) if start == "clean" else radii)
        ball = Ball(clean, per_image(radii, clean), norm)
        points = self.nearest.on_device(rows) if start == "worst" else clean
        points = ball.random_point() if start == "random" else points
        least, trend = torch.full_like(radii, torch.inf), None
        momentum = max(source.momentum(schedule), norm.momentum)
        steps = zip(schedule.sizes(1), schedule.widths(), planned.shares(), strict=True)
        for at, (size, width, share) in enumerate(steps):
            gradient, z = source.slope(points, aim, width)
            z = source.true_outputs(points, z)
            self.nearest.record(rows, clean, points, z)
            gain = norm.gain(ball, points, gradient).cpu().clamp_min(1e-30)
            missing = (self.nearest.least_margins(z) - aim.margins(z)) / gain
            share += _LEAST_SHARE
            if start == "clean" and not at:
                wanted = missing.clamp_max(_FIRST_RADIUS * self.diameter)
            else:
                # An example is evidence, but what lies nearer than it is a guess.
                least = least.minimum(radii + missing.clamp_min(-_OVERSHOOT * radii))
                wanted = (radii + missing).clamp(radii / (1 + share), radii * (1 + share))
            wanted = wanted * (1 + _OVERSHOOT * share)
            if norm.is_whole:  # Only a count below the best so far is worth a step.
                wanted = wanted.where(missing < 0, wanted.maximum(radii + 1))
                wanted = wanted.minimum(self.nearest.distances[rows] - 1)
            wanted = self._allowed(wanted)
            ball = Ball(clean, per_image(wanted, clean), norm)
            points = norm.rescaled(ball, points, per_image(wanted / radii, clean))
            trend, radii = running_mean(gradient, trend, momentum), wanted
            points = norm.step(ball, points, trend, size * ball.eps)
        self.nearest.record(rows, clean, points, self.model.scores(points))
        return least

    def _allowed(self, radii: Tensor) -> Tensor:
        radii = radii.nan_to_num(self.diameter).clamp(1e-7 * self.diameter, self.diameter)
        return radii.round().clamp_min(1) if self.norm.is_whole else radii
