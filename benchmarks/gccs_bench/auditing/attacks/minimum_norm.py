"""The search for smallest perturbations, by gradient ascent in balls that follow the boundary."""

import torch
from torch import Tensor

from gccs_plugin.adversarial.ascent import running_mean
from gccs_plugin.adversarial.norms import Ball

from .gradient import MIXED_AT_ONCE, GradientSource, best_mixture
from .model import Aim
from .schedule import EACH_CLASS, RESTARTS, RadiusRound, Start, StepSchedule
from .search import NearestExamples, per_image

# The first run has no estimate of the distance yet, so its radius may treble in one step.
_SCALE = RadiusRound(StepSchedule(8), 2)
# A distance is small if it is under this share of the distance from a black image to a white one,
# which is half a grey level in each pixel. Beyond that, a flat margin can stall two runs alike.
_SMALL_CHANGE = 0.5 / 255
# For such an image, the distances to this many classes are estimated, at two passes each.
_SCREENED_CLASSES = 9
# A class gets a run in the second round if its estimate is at most this multiple of the least.
_NEAR_CLASS = 1.3
# That round starts near the boundary, so its radii change little.
_SECOND_ROUND = RadiusRound(StepSchedule(12, smoothed=0.4, momentum=0.3), 0.1)
# Its smoothing matters little, so it is measured on only this many images.
_FEW_IMAGES = 3
# An image has converged if that round improved on the first run by less than this share. A lower
# limit sends more images through the long rounds, at about 500 passes each.
_TOLERANCE = 0.05
# The first radius is at most this share of the distance from a black image to a white one.
_FIRST_RADIUS = 0.1
# Even in a run's last step, a radius may change by this share.
_LEAST_CHANGE = 0.002
# Radii aim beyond the boundary by this share of their allowed change. More would give longer
# examples, and less would leave more runs with none.
_OVERSHOOT = 0.1
# A targeted search ends by trying for these shares of each distance, up to so many times each.
_MIXING_SHARES, _MOST_MIXINGS = (0.97, 0.994), 6


class MinimumNormAttack:
    """Finds each image's nearest adversarial example, by following one source of gradients.

    The nearest relative is the Fast Minimum-Norm attack (Pintor et al. 2021), which also adapts the
    radius of a ball while it climbs the margin. Here each pair of image and wrong class has a ball
    of its own, every step moves the radius towards the linear estimate of the boundary, and the
    gradient is smoothed. The runs narrow from several classes to one.

    Attributes:
        estimates: The estimated distance from each image to each of its wrong classes.
        has_converged: Whether each image needs no further rounds.
    """

    SAVED = ("estimates", "has_converged")

    def __init__(self, nearest: NearestExamples, source: GradientSource) -> None:
        self.nearest, self.plain_source = nearest, source
        self.model, self.norm = nearest.model, nearest.norm
        self.estimates = torch.full_like(self.model.competitor_margins, torch.inf)
        self.has_converged = torch.zeros_like(self.model.correct)
        self.diameter = self.norm.diameter(self.model.x[0].numel())

    def rows(self) -> Tensor:
        """Return the images whose distance could still shrink and has not converged."""
        rows = self.nearest.rows()
        return rows[~self.has_converged[rows]]

    def estimate_scale(self) -> None:
        """Estimate each distance roughly, with plain gradients towards the highest wrong class."""
        for rows in self.model.pools(self.rows()):
            radii, aim = self.nearest.distances[rows], self.model.aim[rows]
            found = self._run(rows, aim, radii, "clean", _SCALE, self.plain_source)
            self.estimates[rows] = found[:, None]

    def finish_small_distances(self) -> None:
        """If most distances are small, give those a second round, and note which converge.

        Across so small a change the margin is nearly linear. So the gradients at the clean image
        tell which classes are worth a run, and two runs that agree are unlikely to be beaten.
        """
        if self.norm.is_sparse or self.model.aim.is_targeted:  # Those go on improving for longer.
            return
        nearest, rows = self.nearest, self.rows()
        is_small = nearest.distances[rows] < _SMALL_CHANGE * self.diameter
        if 2 * is_small.sum() <= len(rows):  # On a robust model, there is little to be saved.
            return
        rows = rows[is_small]
        first = nearest.distances[rows]
        linear = torch.cat([self._linear_distances(pool) for pool in self.model.pools(rows)])
        is_near = linear <= _NEAR_CLASS * linear.amin(dim=1, keepdim=True)
        is_near[:, 0] = True  # The first run went towards this class.
        places, ranks = is_near.nonzero().T
        radius = float(first.median())
        source = self.plain_source.smoothed_for(self.norm, radius, rows[:_FEW_IMAGES])
        # Each run starts at its linear estimate, lengthened as much as the first class's had to be.
        radii = (linear * (first / linear[:, 0]).clamp_min(1)[:, None])[is_near]
        second = self._run_pairs(rows[places], ranks, _SECOND_ROUND, source, radii)[ranks == 0]
        converged = rows[second > (1 - _TOLERANCE) * first]
        self.has_converged[converged] = True
        nearest.tighten(converged)

    def run_round(self, name: str, planned: RadiusRound) -> None:
        """Run the round called `name` on the images that have not converged."""
        rows, source, known = self.rows(), self._smoothed(), self.estimates.shape[1]
        if name == EACH_CLASS:
            classes = torch.arange(min(planned.classes, known))
            rows, ranks = torch.cartesian_prod(rows, classes).T
            self.estimates[:, len(classes) :] = torch.inf
            self.estimates[rows, ranks] = self._run_pairs(rows, ranks, planned, source)
        elif name == RESTARTS:  # These go towards the classes that have proved nearest.
            order = self.estimates[rows].argsort(dim=1, stable=True)
            ranks = order[:, torch.arange(planned.classes) % known].flatten()
            self._run_pairs(rows.repeat_interleave(planned.classes), ranks, planned, source)
            # Radii shrink slowly, so short runs can end far beyond a boundary that is very near.
            self.nearest.tighten_far_examples(rows)
        else:
            self._refine(planned, source)

    def run_all(self, rounds: dict[str, RadiusRound]) -> None:
        self.estimate_scale()
        for name, planned in rounds.items():
            self.run_round(name, planned)

    def _refine(self, planned: RadiusRound, source: GradientSource) -> None:
        """Make one long run from each image's nearest example, or from the image if it has none."""
        nearest = self.nearest
        for rows in self.model.pools(self.rows()):
            is_found = nearest.distances[rows].isfinite()
            estimate, rank = self.estimates[rows].min(dim=1)
            classes = nearest.predictions[rows].where(is_found, self.model.competitors[rows, rank])
            radii = nearest.distances[rows].where(is_found, 2 * estimate)
            aim = self.model.aim[rows].towards(classes)
            self._run(rows, aim, radii, "best", planned, source)
        if self.model.aim.is_targeted:
            self._mix()

    def _mix(self) -> None:
        """Try `best_mixture` just inside each distance, and again while the distance shrinks."""
        nearest, model = self.nearest, self.model
        for share in _MIXING_SHARES:
            rows = self.rows()
            rows = rows[nearest.distances[rows].isfinite()]
            for _ in range(_MOST_MIXINGS):
                before = nearest.distances[rows]
                for pool in rows.split(MIXED_AT_ONCE) if len(rows) else ():
                    clean = model.images(pool)
                    ball = Ball(clean, per_image(share * nearest.distances[pool], clean), self.norm)
                    start = ball.project(nearest.on_device(pool))
                    points = best_mixture(self.plain_source, ball, start, model.aim[pool])
                    nearest.record(pool, clean, points, model.scores(points))
                rows = rows[nearest.distances[rows] < before]

    def _linear_distances(self, rows: Tensor) -> Tensor:
        """Return how far each near class would be if the gradient at the clean image held."""
        model, clean = self.model, self.model.images(rows)
        ball = Ball(clean, per_image(self.nearest.distances[rows], clean), self.norm)
        distances = []
        for competitors in model.competitors[rows, :_SCREENED_CLASSES].T:
            aim = model.aim[rows].towards(competitors)
            gradient, z = self.plain_source.gradient(clean, aim)
            distances.append(-aim.margins(z) / self._gain(ball, clean, gradient))
        return torch.stack(distances, dim=1)

    def _gain(self, ball: Ball, points: Tensor, gradient: Tensor) -> Tensor:
        """Return by how much the margin would rise for each unit of radius."""
        return self.norm.gain(ball, points, gradient).cpu().clamp_min(1e-30)

    def _smoothed(self) -> GradientSource:
        """Return the source with a smoothing that suits the typical distance so far."""
        if not len(rows := self.rows()):
            return self.plain_source
        scales = self.nearest.distances[rows].minimum(self.estimates[rows].amin(dim=1))
        sample = (self.model.is_open & ~self.has_converged).nonzero().squeeze(1)
        radius = float(self._allowed(scales).median())
        return self.plain_source.smoothed_for(self.norm, radius, sample)

    def _run_pairs(
        self,
        rows: Tensor,
        ranks: Tensor,
        planned: RadiusRound,
        source: GradientSource,
        radii: Tensor | None = None,
    ) -> Tensor:
        aim = self.model.aim[rows].towards(self.model.competitors[rows, ranks])
        radii = self.estimates[rows, ranks] if radii is None else radii
        radii = radii.minimum(self.nearest.distances[rows])
        found = torch.zeros(len(rows))
        for pool in self.model.pools(torch.arange(len(rows))):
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
        """Make one run for each row, and return the least estimate of its distance."""
        norm, clean = self.norm, self.model.images(rows)
        radii = self._allowed(torch.ones_like(radii) if start == "clean" else radii)
        ball = Ball(clean, per_image(radii, clean), norm)
        if start == "best":
            points = self.nearest.on_device(rows)
        else:
            points = ball.random_point() if start == "random" else clean
        least, direction = torch.full_like(radii, torch.inf), None
        momentum = max(source.momentum(planned.schedule), norm.momentum)
        steps = zip(planned.schedule.course(1), planned.changes(), strict=True)
        for step, ((size, width), change) in enumerate(steps):
            gradient, z = source.gradient(points, aim, width)
            if not source.is_exact:
                z = self.model.scores(points)
            self.nearest.record(rows, clean, points, z)
            missing_margin = self.nearest.least_margins(z) - aim.margins(z)
            missing = missing_margin / self._gain(ball, points, gradient)
            change += _LEAST_CHANGE
            if start == "clean" and step == 0:
                wanted = missing.clamp_max(_FIRST_RADIUS * self.diameter)
            else:
                # An example is evidence, but what lies nearer than it is a guess.
                least = least.minimum(radii + missing.clamp_min(-_OVERSHOOT * radii))
                wanted = (radii + missing).clamp(radii / (1 + change), radii * (1 + change))
            wanted = wanted * (1 + _OVERSHOOT * change)
            if norm.is_whole:  # Only a count below the best so far is worth a step.
                wanted = wanted.where(missing < 0, wanted.maximum(radii + 1))
                wanted = wanted.minimum(self.nearest.distances[rows] - 1)
            wanted = self._allowed(wanted)
            ball = Ball(clean, per_image(wanted, clean), norm)
            points = norm.rescaled(ball, points, per_image(wanted / radii, clean))
            direction, radii = running_mean(gradient, direction, momentum), wanted
            points = norm.step(ball, points, direction, size * ball.eps)
        self.nearest.record(rows, clean, points, self.model.scores(points))
        return least

    def _allowed(self, radii: Tensor) -> Tensor:
        radii = radii.nan_to_num(self.diameter).clamp(1e-7 * self.diameter, self.diameter)
        return radii.round().clamp_min(1) if self.norm.is_whole else radii
