"""Tokens against error on held-out episodes, ours and FAST's, for benchmarks/tokenizer.py."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.fft import dct, idct
from scipy.spatial.transform import Rotation
from tokenizer_sources import Episodes, Size, paper_scales, split

from motion_tokenizer import MotionTokenizer, path_errors

FOLDS = 3
TOLERANCES = np.geomspace(0.0024, 0.022, 9)
FAST_SCALES = np.geomspace(40, 340, 11)
MILLIMETRES = np.array([2, 3, 4, 5, 6])


class Curve(NamedTuple):
    """One point per setting, by rising error."""

    millimetres: np.ndarray
    degrees: np.ndarray
    tokens: np.ndarray

    def at(self, millimetres: np.ndarray) -> "Curve":
        """Interpolated in logarithms; NaN where the sweep does not reach."""
        wanted, known = np.log(millimetres), np.log(self.millimetres)
        return Curve(*(np.exp(np.interp(wanted, known, np.log(y), np.nan, np.nan)) for y in self))

    def best_case(self) -> "Curve":
        """The lower convex hull. FAST's length jumps with where zero lands among Unicode's classes."""
        x, y = np.log(self.millimetres), np.log(self.tokens)
        hull = y.copy()
        for first, last in zip(*np.triu_indices(len(x), 2), strict=True):
            chord = np.interp(x[first:last], x[[first, last]], y[[first, last]])
            hull[first:last] = np.minimum(hull[first:last], chord)
        return self._replace(tokens=np.exp(hull))


def sweep(peer: Any, sources: dict[str, Episodes], folds: int, size: Size) -> dict[str, dict[str, Curve]]:
    """Per source, the curves "ours" and "FAST", pooled over the held-out episodes of each fold."""
    tolerances = TOLERANCES[:: size.setting_stride]
    fast_scales = FAST_SCALES[:: size.setting_stride] if peer else []
    measured: dict[tuple, list[np.ndarray]] = defaultdict(list)
    for fold in range(folds):
        training, held_out = split(sources, fold, FOLDS)
        for tolerance in tolerances:
            ours = MotionTokenizer.fit(training, tolerance, vocab_size=size.vocab_size, kind="wrist")
            for name, windows in held_out.items():
                ids = ours.encode(windows)
                decoded = ours.decode(ids, steps=windows.shape[1], channels=windows.shape[2])
                measured[name, "ours", tolerance].append(_score(windows, decoded, ids))
        normalised = [window / paper_scales(window) for window in training]
        for scale in fast_scales:
            fast = peer.fit(normalised, scale=scale, vocab_size=size.vocab_size)
            for name, windows in held_out.items():
                scales = paper_scales(windows)
                # FAST is charged for its rounding alone, not for windows that it clamps or fails to decode.
                rounded = np.around(dct(windows / scales, axis=1, norm="ortho") * scale) / scale
                decoded = idct(rounded, axis=1, norm="ortho") * scales
                measured[name, "FAST", scale].append(_score(windows, decoded, fast(windows / scales)))

    def curve(name: str, side: str, settings: np.ndarray) -> Curve:
        means = np.array([np.hstack(measured[name, side, setting]).mean(axis=1) for setting in settings])
        metres, radians, tokens = means[means[:, 0].argsort()].T
        return Curve(1000 * np.sqrt(metres), np.degrees(np.sqrt(radians)), tokens)

    curves = {name: {"ours": curve(name, "ours", tolerances)} for name in sources}
    if peer:
        for name, sides in curves.items():
            sides["FAST"] = curve(name, "FAST", fast_scales).best_case()
    return curves


def compare(curves: dict[str, dict[str, Curve]]) -> dict[str, float]:
    """Print the table, and return per source the geometric mean of FAST's tokens over ours."""
    print("\nTokens per window at equal path error, FAST / ours (rotation error, ours over FAST's)")
    print(f"{'':8}" + "".join(f"{f'{mm} mm':>21}" for mm in MILLIMETRES) + "   fewer")
    gains = {}
    for name, pair in curves.items():
        ours = pair["ours"].at(MILLIMETRES)
        if "FAST" not in pair:
            print(f"{name:8}" + "".join(f"{f'- / {tokens:.1f}':>21}" for tokens in ours.tokens))
            continue
        fast = pair["FAST"].at(MILLIMETRES)
        gains[name] = float(np.exp(np.nanmean(np.log(fast.tokens / ours.tokens))))
        cells = zip(fast.tokens, ours.tokens, ours.degrees / fast.degrees, strict=True)
        row = "".join(f"{f'{a:.1f} / {b:.1f} ({turn:.2f})':>21}" for a, b, turn in cells)
        print(f"{name:8}{row}   {gains[name]:.2f}x")
    return gains


def plot(curves: dict[str, dict[str, Curve]], path: Path) -> None:
    from matplotlib.figure import Figure

    titles = {"droid": "DROID", "egodex": "EgoDex", "franka": "Franka", "bridge": "Bridge", "g1": "G1"}
    figure = Figure((2.3 * len(curves), 2.7), layout="constrained")
    panels = figure.subplots(1, len(curves), squeeze=False)[0]
    for axes, name in zip(panels, [name for name in titles | curves if name in curves], strict=True):
        millimetres = np.linspace(MILLIMETRES[0], MILLIMETRES[-1], 17)
        for side, label, colour in (("FAST", "FAST", "0.5"), ("ours", "motion-tokenizer", "C0")):
            axes.plot(millimetres, curves[name][side].at(millimetres).tokens, color=colour, label=label)
        axes.set(title=titles.get(name, name), xlabel="RMS path error (mm)", xticks=MILLIMETRES, ylim=0)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("tokens per second")
    panels[0].legend(frameon=False, loc="lower left", fontsize="small")
    figure.savefig(path, dpi=110)


def _score(true: np.ndarray, decoded: np.ndarray, ids: list[list[int]]) -> np.ndarray:
    """Per window: squared path error, squared angle between the composed orientations, and tokens."""
    count, steps, _ = true.shape
    turns = [each.reshape(count, steps, -1, 2, 3)[..., 1, :].swapaxes(0, 1) for each in (true, decoded)]
    facing = [Rotation.identity(), Rotation.identity()]
    squares = np.zeros(turns[0][0].size // 3)
    for step in range(steps):
        facing = [
            Rotation.from_rotvec(t[step].reshape(-1, 3)) * f for t, f in zip(turns, facing, strict=True)
        ]
        squares += (facing[0] * facing[1].inv()).magnitude() ** 2 / steps
    angles = squares.reshape(count, -1).mean(axis=1)
    return np.array([path_errors(true, decoded)[0] ** 2, angles, list(map(len, ids))])
