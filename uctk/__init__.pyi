from .annotate.compare import compare_labels as compare_labels
from .annotate.converting import convert_labels as convert_labels
from .annotate.importing import import_labels as import_labels
from .annotate.importing import start_project as start_project
from .annotate.proposing import propose_batch as propose_batch
from .annotate.retraining import retrain as retrain
from .annotate.status import export_labels as export_labels
from .annotate.status import project_status as project_status
from .calibrate.run import calibrate_model as calibrate_model
from .calibrate.run import calibrate_predictions as calibrate_predictions
from .core.errors import InputError as InputError
from .core.errors import UctkError as UctkError
from .data.annotations.read import read_labels as read_labels
from .data.datasets.duplicates import find_duplicates as find_duplicates
from .export import export_model as export_model
from .inference.model import Model as Model
from .inference.model import load as load
from .inference.prediction import Prediction as Prediction
from .review.run import audit_results as audit_results
from .review.server import serve_review as serve_review
from .score.folders import evaluate_folder as evaluate_folder
from .score.folders import score_folder as score_folder
from .tools.bench.run import benchmark as benchmark
from .train.pipeline import adapt_model as adapt_model
from .train.pipeline import train_model as train_model
from .train.unlabelled import adapt_without_labels as adapt_without_labels

__version__: str
