"""Converts a fitted map to and from the fields that are saved with its result."""

import weakref
from typing import cast

import msgspec
import numpy as np
from msgspec import structs

from ...agents.learning.basis import GridBasis
from ...agents.learning.maps.binning import EQUAL_WEIGHTING
from ...agents.learning.maps.changing.model import ChangingModel
from ...agents.learning.maps.grid import GridModel
from ...agents.learning.maps.log_transform import LogTransform
from ...agents.learning.maps.model import MapPredictor
from ...agents.learning.maps.multiscale import LevelModel
from ...agents.learning.posterior import Posterior
from ...agents.model_selection.cell_plan import CellPlan
from ...agents.model_selection.config import ModelConfig
from ...agents.model_selection.payloads import Payload, build_payload
from ...agents.model_selection.selection import AnyModel, get_model
from ...agents.model_selection.transform_selection import convert_outlier_values
from ...scenarios.config.schema import Scenario
from ...scenarios.fitted_map import FittedMap
from ...scenarios.tables.projection import Projection
from .answers import Answer, FieldAnswer, LinearAnswer
from .figures import Estimate, SelectedSettings
from .migration import migrate_level_sums

_PREDICTOR_CACHE: dict[int, MapPredictor] = {}
"""The latest predictor, by the id of its answer.

The check, the predictions and the report all need it, but it is too large to keep with every result.
"""


class FieldMap(FittedMap):
    """A fitted map that converts to and from the fields of a result."""

    @classmethod
    def from_answer(
        cls,
        answer: Answer | None,
        estimate: Estimate,
        selected_settings: SelectedSettings | None,
        settings: Scenario,
    ) -> FieldMap:
        """Return the map in a result's fields. Raises `ValueError` if `answer` is not a map."""
        if not isinstance(answer, FieldAnswer):
            raise ValueError("This result holds no map of a field.")
        survey = settings.survey
        predictor = _PREDICTOR_CACHE.get(id(answer)) or _cache_predictor(
            answer, _rebuild_predictor(answer, estimate, selected_settings, settings)
        )
        fit = answer.weights[0], answer.gamma, answer.support, answer.covariance
        projection = Projection(survey.centre, survey.from_zero) if survey else Projection()
        transform = None if answer.log_transform is None else LogTransform(*answer.log_transform.tolist())
        log_evidence = np.nan if estimate.log_evidence is None else estimate.log_evidence
        posterior = Posterior(*fit, log_evidence, predictor.noise_std)
        return cls(predictor, posterior, projection, transform)

    def to_selected_settings(self, config: ModelConfig, cell_plan: CellPlan | None) -> SelectedSettings:
        """Return the scenario tables that reproduce this model. `config` has the user's own settings."""
        model = get_model(self.predictor)
        basis, estimator = self.predictor.to_settings(self.posterior, config.grid, config.region or None)
        if estimator["max_variance"] == np.inf:
            estimator["max_variance"] = "inf"
        if model.weighting != EQUAL_WEIGHTING:
            estimator["shared_std"] = model.weighting.shared
        selected_settings = cast(SelectedSettings, {"basis": basis, "estimator": estimator})
        if self.transform:
            selected_settings["survey"] = {"transform": "log", "log_shift": self.transform.shift}
            if outliers := estimator.get("wild"):
                estimator["wild"] = list(map(list, convert_outlier_values(outliers, self.transform.from_log)))
        if cell_plan and model.pools_readings and not model.time_range:
            basis["cells"] = cell_plan.divisions
        if model.rounding or cell_plan:
            selected_settings["consensus"] = {"rounding": model.rounding}
        return selected_settings

    def to_answer(self, fit: LinearAnswer, payload: Payload) -> FieldAnswer:
        """Return `fit` extended by the model and the global sum, in the form of `payload`."""
        model, stats = get_model(self.predictor), self.predictor.statistics
        sums, cell_table = model.split_cell_table(self.predictor.global_sum)
        # A changing map's table of cells stands for all its sums.
        D_values, c, *scalar_sums = payload.encode_sums(model, sums) if sums else np.empty((3, 0))
        yy, reading_count = scalar_sums if model.fixed_grid else np.array([[stats.yy], [stats.count]])
        answer = FieldAnswer(
            **structs.asdict(fit),
            centres=self.predictor.basis.centres,
            D_values=D_values,
            c=c,
            yy=yy,
            count=reading_count,
            cell_table=cell_table,
            log_transform=np.array(structs.astuple(self.transform)) if self.transform else None,
        )
        if not model.fixed_grid:  # a fixed grid is stored in `chosen`
            answer.tallies, answer.model = np.concatenate(scalar_sums), np.array(encode_model(model))
            _cache_predictor(answer, self.predictor)
        return answer


def _cache_predictor(answer: FieldAnswer, predictor: MapPredictor) -> MapPredictor:
    """Cache `predictor` for as long as `answer` lives, evicting the previous one, and return it."""
    _PREDICTOR_CACHE.clear()
    _PREDICTOR_CACHE[id(answer)] = predictor
    weakref.finalize(answer, _PREDICTOR_CACHE.pop, id(answer), None)
    return predictor


def _rebuild_predictor(
    answer: FieldAnswer, estimate: Estimate, selected_settings: SelectedSettings | None, settings: Scenario
) -> MapPredictor:
    """Return the predictor for the model and the global sum stored in `answer`."""
    model: AnyModel
    if answer.tallies is None:
        assert selected_settings and estimate.noise_std
        basis_settings = selected_settings["basis"]
        lower, upper = zip(*basis_settings["region"], strict=True)
        basis = GridBasis(
            lower,
            upper,
            tuple(basis_settings["grid"]),
            tuple(basis_settings["width"]),
            basis_settings["constant"],
        )
        model = GridModel(basis, estimate.noise_std, np.inf, is_sum_exact=settings.consensus.is_exact)
        scalar_sums = [answer.yy, answer.count]
    else:
        model, scalar_sums = decode_model(str(answer.model)), list(answer.tallies[:, None])
    cell_tables = [] if answer.cell_table is None else [answer.cell_table]
    if model.time_range:
        return model.build_predictor(cell_tables)
    payload, sums = (build_payload(settings.consensus.payload), [answer.D_values, answer.c, *scalar_sums])
    if answer.model is not None:
        sums = migrate_level_sums(str(answer.model), sums)
    return model.build_predictor(payload.decode_sums(model, sums) + cell_tables)


def encode_model(model: AnyModel) -> str:
    """Return `model` as JSON. An infinite bound becomes null, which no fitted map depends on."""
    return msgspec.json.encode(model, enc_hook=lambda array: array.tolist()).decode()


def decode_model(text: str) -> LevelModel | ChangingModel:
    """Return the multilevel model in the JSON `text`."""
    model: LevelModel | ChangingModel = msgspec.json.decode(
        text, type=LevelModel | ChangingModel, dec_hook=lambda _, rows: np.array(rows, dtype=np.intp)
    )
    return model
