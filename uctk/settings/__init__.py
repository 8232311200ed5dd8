"""Every setting, with its default, limits and help. The CLI's options are made from these."""

from uctk.settings.annotation import ConvertSettings as ConvertSettings
from uctk.settings.annotation import ImportSettings as ImportSettings
from uctk.settings.annotation import ProposeSettings as ProposeSettings
from uctk.settings.annotation import RetrainSettings as RetrainSettings
from uctk.settings.bench import BenchSettings as BenchSettings
from uctk.settings.calibration import CalibrateSettings as CalibrateSettings
from uctk.settings.export import ExportSettings as ExportSettings
from uctk.settings.inference import RuntimeSettings as RuntimeSettings
from uctk.settings.inputs import InputSettings as InputSettings
from uctk.settings.patients import GroupSettings as GroupSettings
from uctk.settings.review import AuditSettings as AuditSettings
from uctk.settings.review import ServeSettings as ServeSettings
from uctk.settings.scoring import BreakdownSettings as BreakdownSettings
from uctk.settings.scoring import OutputSettings as OutputSettings
from uctk.settings.scoring import PredictionSettings as PredictionSettings
from uctk.settings.scoring import ReviewSettings as ReviewSettings
from uctk.settings.scoring import SpacingSettings as SpacingSettings
from uctk.settings.training import AdaptSettings as AdaptSettings
from uctk.settings.training import TrainSettings as TrainSettings
