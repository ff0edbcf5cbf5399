"""The motion of one object, and the extension of a tracklet to all detections along it."""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial import polynomial

from dia_tools.core.arrays import Array

_MIN_CURVED_TIMES = 6  # distinct times that constrain an acceleration
_MAX_EXTRAPOLATION = 3  # durations of the track so far
_MIN_DRIFT_STATISTIC = 20  # F statistic of a linear motion against a fixed position
MAX_FLUX_RATIO = 3  # between detections of one moving object


@dataclass(frozen=True)
class Motion:
    """Position as a polynomial of the time since the middle of [`start`, `end`]."""

    start: float
    end: float
    coefficients: Array  # (terms, dimensions): position, velocity and perhaps acceleration / 2
    scatter: float  # rms distance of the fitted positions

    @staticmethod
    def fit(times: Array, positions: Array) -> Motion:
        """Return the least-squares motion. `times` must have two distinct values."""
        start, end = times.min(), times.max()
        offsets = times - (start + end) / 2
        degree = 1 + (len(np.unique(times)) >= _MIN_CURVED_TIMES)
        design = polynomial.polyvander(offsets, degree)
        coefficients = np.linalg.lstsq(design, positions)[0]
        scatter = np.sqrt(np.sum((design @ coefficients - positions) ** 2) / len(times))
        return Motion(start, end, coefficients, float(scatter))

    def predict_positions(self, times: Array) -> Array:
        """Return the (n, dimensions) positions at `times`."""
        return polynomial.polyval(times - (self.start + self.end) / 2, self.coefficients).T


@dataclass(frozen=True)
class Detections:
    """Detections that can belong to a moving object, in order of time."""

    times: Array
    positions: Array
    flux: Array
    objects: Array  # index of the cluster of fixed position that holds each detection
    epoch_counts: Array  # per cluster, including the detections that are not listed here
    radius: float  # of the clusters

    def find_drifting_objects(self) -> Array:
        """Return the clusters that a source crosses at constant velocity.

        A source that moves by less than `radius` between epochs forms a chain of such clusters.
        """

        def sum_objects(values: Array) -> Array:
            return np.bincount(self.objects, values, len(self.epoch_counts))

        counts = sum_objects(np.ones(len(self.times)))
        times, *axes = (
            values - sum_objects(values)[self.objects] / counts[self.objects]
            for values in (self.times, *self.positions.T)
        )
        explained = sum(sum_objects(times * axis) ** 2 for axis in axes)
        explained = explained / np.maximum(sum_objects(times**2), 1e-12)
        residual = sum(sum_objects(axis**2) for axis in axes) - explained
        is_drifting = explained * (counts - 2) > _MIN_DRIFT_STATISTIC * np.maximum(residual, 0)
        # Positions that are uniform over a length L have the variance L² / 12.
        return np.flatnonzero(is_drifting & (12 * explained > counts * self.radius**2 / 4))

    def extend_track(self, members: Array) -> tuple[Array, Motion]:
        """Return the clusters `members` plus those along their motion, and that motion.

        A cluster joins if most of its detections lie on the track, so a variable star that the
        track crosses does not.
        """
        while True:
            is_member = np.isin(self.objects, members)
            motion = Motion.fit(self.times[is_member], self.positions[is_member])
            margin = _MAX_EXTRAPOLATION * (motion.end - motion.start)
            rows = slice(*np.searchsorted(self.times, [motion.start - margin, motion.end + margin]))
            offsets = self.positions[rows] - motion.predict_positions(self.times[rows])
            flux, median_flux = self.flux[rows], np.median(self.flux[is_member])
            is_on_track = (np.linalg.norm(offsets, axis=1) < self.radius) & ~(
                np.maximum(flux, median_flux) > MAX_FLUX_RATIO * np.minimum(flux, median_flux)
            )
            objects, counts = np.unique(self.objects[rows][is_on_track], return_counts=True)
            extended = np.union1d(members, objects[2 * counts > self.epoch_counts[objects]])
            if len(extended) == len(members):
                return members, motion
            members = extended
