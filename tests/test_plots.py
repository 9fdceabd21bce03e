"""Each test reads back what was drawn."""

import subprocess
import sys

import jax
import matplotlib
import numpy as np
import pytest
import xarray
from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.quiver import Quiver
from scipy import stats

import jaxplan
from jaxplan import plot

pytestmark = pytest.mark.filterwarnings("error")
matplotlib.use("agg")


@pytest.fixture
def ax():
    return Figure(figsize=(3, 2), dpi=50).subplots()


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def colours_at(ax, points):
    """The pixels at some data coordinates."""
    canvas = FigureCanvasAgg(ax.figure)
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())[::-1] / 255
    return [pixels[row, column] for column, row in ax.transData.transform(points).astype(int)]


def test_matplotlib_is_needed_only_to_draw():
    script = (
        "import sys; sys.modules['matplotlib'] = None\n"
        "import jaxplan.plot\n"
        "jaxplan.plot.policy_regions([[0, 1]])"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.endswith('needs matplotlib: pip install "jaxplan[plot]"\n')


def test_each_call_without_axes_makes_a_figure():
    first, second = plot.learning_curves([1, 2]), plot.learning_curves([1, 2])
    assert first.figure is not second.figure
    pyplot.close("all")


def test_traced_input_is_refused(ax):
    with pytest.raises(ValueError, match="curves is traced"):
        jax.eval_shape(lambda runs: plot.learning_curves(runs, ax=ax), np.ones(3))


class TestGrid:
    def arrows(self, ax):
        (quiver,) = (each for each in ax.collections if isinstance(each, Quiver))
        return np.stack([quiver.X, quiver.Y, quiver.U, quiver.V], -1)

    def test_arrows_point_where_the_model_moves(self, ax):
        text_map, policy = "S..\n...\n#.G", np.array([1, 2, 3, 0, -1, 2, 0, 1, 0])
        values = np.array([1, 2, 3, 4, np.nan, -np.inf, 99, 8, 99])
        assert plot.grid(text_map, values, policy, ax=ax) is ax
        x, y, right, down = self.arrows(ax).T
        cells = 3 * y.round() + x.round()
        assert cells.tolist() == [0, 1, 2, 3, 5, 7]
        moved = np.asarray(jaxplan.examples.gridworld(text_map).next_states)[range(9), policy, 0]
        np.testing.assert_array_equal(
            cells + 3 * np.sign(down) + np.sign(right), moved[cells.astype(int)]
        )
        assert ax.yaxis_inverted()
        assert ax.images[-1].get_clim() == (1, 8)
        assert {text.get_text() for text in ax.texts} == {*"12348SG", "-inf"}
        top_right, wall = colours_at(ax, [(2.3, -0.3), (0, 2)])
        np.testing.assert_allclose(top_right, ax.images[-1].to_rgba(3), atol=0.01)
        np.testing.assert_allclose(wall, (0.6, 0.6, 0.6, 1), atol=0.01)

    def test_chances_scale_arrows_in_any_order_of_actions(self, ax):
        policy = np.array([[0.25, 0.75], [1, 0]])
        plot.grid((1, 2), None, policy, terminal=[0, 1], action_names=("left", "down"), ax=ax)
        left, down = self.arrows(ax)
        np.testing.assert_allclose(
            [left, down], np.array([[0, 0, -1, 0], [0, 0, 0, 3]]) * down[3] / 3
        )
        assert down[3] > 0

    def test_large_grids_are_thinned(self, ax):
        plot.grid((400, 400), np.arange(400**2), np.zeros(400**2, int), ax=ax)
        assert (len(self.arrows(ax)), len(ax.texts)) == (40 * 40, 0)

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            (((2, 3), np.ones((4, 6))), r"values must have shape \[6\] .* found \[4, 6\]"),
            (((1, 2), None, [0, 4]), "no entry for the policy's action 4"),
            (((1, 2), None, [0.0, 1.0]), r"a floating policy must have shape \[2, 4\]"),
            ((6,), "layout must be a text map or"),
        ],
    )
    def test_bad_arguments(self, arguments, message):
        with pytest.raises(ValueError, match=message):
            plot.grid(*arguments)


class TestPolicyRegions:
    @pytest.mark.parametrize("labelled", [False, True])
    def test_each_member_has_the_colour_of_its_policy(self, ax, labelled):
        x, y = np.array([100, 1, 10]), np.array([0.2, 0.4])
        policies = np.array([[[1, 1], [0, 1]], [[0, 1], [-1, -1]], [[1, 0], [1, 1]]])
        data, axes = policies, {"x": x, "y": y}
        if labelled:
            array = xarray.DataArray(policies, {"cost": x, "slip": y}, ("cost", "slip", "state"))
            data = xarray.Dataset({"policy": array.where(array >= 0).T})
            axes = {"x": "cost"}
        plot.policy_regions(data, **axes, action_names="ab", ax=ax)
        assert legend_of(ax) == ["A: a, b", "B: b, a", "C: b, b", "invalid"]
        assert (ax.get_xscale(), ax.get_ylabel()) == ("log", "slip" * labelled)
        keys = [patch.get_facecolor() for patch in ax.get_legend().get_patches()]
        found = colours_at(ax, [(across * 2, up + 0.06) for across in x for up in y])
        expected = [keys[2], keys[0], keys[0], (1, 1, 1, 1), keys[1], keys[2]]
        np.testing.assert_allclose(found, expected, atol=0.01)
        assert {text.get_text(): text.xy for text in ax.texts}["B"] == (10, 0.2)

    def test_many_long_policies_keep_a_short_legend(self, ax):
        policies = np.tile(np.arange(500), (20, 20, 1))
        policies[..., 300], policies[..., 301] = np.indices((20, 20))
        plot.policy_regions(policies, ax=ax)
        *listed, rest = legend_of(ax)
        assert (len({text[3:] for text in listed}), rest) == (12, "and 388 more")
        assert ax.get_legend().get_title().get_text() == "action in states 300-301"

    def test_categories_and_a_users_text(self, ax):
        plot.policy_regions([[3], [5]], x=["low", "high"], describe=lambda p: f"buy {p[0]}", ax=ax)
        assert [label.get_text() for label in ax.get_xticklabels()] == ["low", "high"]
        assert legend_of(ax) == ["A: buy 3", "B: buy 5"]

    def test_nothing_valid(self, ax):
        assert legend_of(plot.policy_regions(np.full((2, 2, 3), -1), ax=ax)) == ["invalid"]

    @pytest.mark.parametrize(
        ("data", "options", "message"),
        [
            ([0, 1], {}, r"shape \[x, y\] or \[x, y, states\]; found \[2\]"),
            ([[0.5]], {}, "whole numbers; found 0.5"),
            ([[0, 1]], {"x": [1, 2]}, "x must have 1 values"),
            ([[2]], {"action_names": "ab"}, "no entry for action 2"),
            (xarray.DataArray(np.ones((2,) * 4)), {}, "Pick one value"),
            (xarray.DataArray([[0]], dims=("slip", "state")), {}, "two parameter dimensions"),
            (xarray.DataArray([[0]]), {"y": "slip"}, "y must name one of"),
        ],
    )
    def test_bad_arguments(self, data, options, message):
        with pytest.raises(ValueError, match=message):
            plot.policy_regions(data, **options)


class TestCurves:
    def band(self, ax, index, at):
        vertices = ax.collections[index].get_paths()[0].vertices
        return np.unique(vertices[vertices[:, 0] == at, 1])

    def test_the_band_is_students_interval_of_the_runs_present(self, ax):
        runs = np.random.default_rng(0).normal(size=(6, 3))
        runs[:2, 1] = np.nan
        x = {"many": [10, 20, 40], "one": [1, 2]}
        plot.learning_curves({"many": runs, "one": [4, 5]}, x=x, confidence=0.9, ax=ax)
        assert legend_of(ax) == ["many", "one"]
        np.testing.assert_allclose(ax.lines[0].get_ydata(), np.nanmean(runs, 0))
        for at, sample in ((10, runs[:, 0]), (20, runs[2:, 1])):
            expected = stats.ttest_1samp(sample, 0).confidence_interval(0.9)
            np.testing.assert_allclose(self.band(ax, 0, at), expected)

    def test_an_error_rate_brings_its_interval(self, ax):
        rate, low, high = np.array([[0.2, 0.1], [0.15, 0], [0.4, 0.3]])
        plot.learning_curves(jaxplan.ErrorRate(rate, low, high, rate, 0), ax=ax, linestyle=":")
        assert (self.band(ax, 0, 2).tolist(), ax.lines[0].get_linestyle()) == ([0, 0.3], ":")

    def test_convergence_is_the_largest_finite_error_of_each_member(self, ax):
        values = np.array([[1, 2, -np.inf], [0, 0, 0]])
        history = np.array([[[0, 5, -1], [1.5, 2, -2]], [[8, 0, 0], [0, 0, -4]]])
        solution = jaxplan.Solution(values, *[None] * 5, history=history)
        plot.convergence({"method": solution}, ax=ax)
        plot.convergence(history[1], values=[8, 0, 1], ax=ax)
        assert [line.get_ydata().tolist() for line in ax.lines] == [[3, 0.5], [8, 4], [1, 8]]
        assert (ax.get_yscale(), legend_of(ax)) == ("log", ["method"])

    @pytest.mark.parametrize(
        ("draw", "message"),
        [
            (lambda: plot.learning_curves({"a": np.ones((2, 2, 2))}), r"curves\['a'\] must have"),
            (lambda: plot.learning_curves([[1, 2]], x=[1]), "has 2 points, but x has shape"),
            (lambda: plot.learning_curves([1], confidence=95), "between 0 and 1; found 95"),
            (lambda: plot.learning_curves({}), "curves is empty"),
            (lambda: plot.convergence(jaxplan.Solution(*[None] * 6)), "pass record=n"),
            (lambda: plot.convergence(np.ones((2, 2))), "pass the true values"),
        ],
    )
    def test_bad_arguments(self, draw, message):
        with pytest.raises(ValueError, match=message):
            draw()


class TestErrorRateMap:
    @pytest.mark.parametrize("log", [False, True])
    def test_contours_lie_where_the_rate_has_their_level(self, ax, log):
        n, gap = np.arange(1, 31), np.linspace(0.1, 1, 20)
        rates = xarray.DataArray(np.exp(-n[:, None] * gap), {"n": n, "gap": gap})
        plot.error_rate_map(rates.where(rates.n != 30), levels=[0.05, 0.99], log=log, ax=ax)
        mesh, contours = ax.collections
        assert (ax.get_xlabel(), ax.get_xscale(), len(contours.levels)) == ("n", "linear", 1)
        np.testing.assert_allclose(np.exp(-contours.get_paths()[0].vertices.prod(1)), 0.05, 0.02)
        assert mesh.get_array().mask[:, -1].all()
        assert mesh.norm(np.exp(-0.1) / 1e4) == pytest.approx(0.5 if log else 1e-4)

    def test_no_errors_at_all(self, ax):
        plot.error_rate_map(np.zeros((2, 2)), log=True, ax=ax)
        assert len(ax.collections) == 1

    def test_logarithms_are_not_rates(self):
        with pytest.raises(ValueError, match=r"from 0 to 1; found -3\.0"):
            plot.error_rate_map([[-3.0]])
