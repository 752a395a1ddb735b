"""What each method can do, known without importing torch, so that planning a study is quick."""

from dataclasses import dataclass

from datamodules.classes import named_class
from lit_modules import settings
from lit_modules.classic.settings import BoostedSettings, LinearSettings
from lit_modules.encoders.settings import EncoderSettings
from lit_modules.recommenders import settings as rankers
from lit_modules.settings import SystemSettings

LANGUAGE_MODEL = "lit_modules.llm.module:LanguageModel"
RERANKER = "lit_modules.llm.module:Reranker"


@dataclass(frozen=True)
class Method:
    settings: type[SystemSettings]
    learns: bool = True
    needs_model: bool = True


BUILT_IN = {
    LANGUAGE_MODEL: Method(settings.LanguageModelSettings),
    RERANKER: Method(settings.LanguageModelSettings, learns=False),
    "lit_modules.llm.hybrid:HybridModel": Method(settings.HybridSettings),
    "lit_modules.llm.per_candidate:PerCandidate": Method(rankers.PerCandidateSettings),
    "lit_modules.baselines.encoder:Classifier": Method(settings.ClassifierSettings),
    "lit_modules.baselines.seq2seq:Seq2Seq": Method(settings.FineTunedSettings),
    "lit_modules.classic.linear:Linear": Method(LinearSettings, needs_model=False),
    "lit_modules.classic.boosted:Boosted": Method(BoostedSettings, needs_model=False),
    "lit_modules.encoders.module:Encoder": Method(EncoderSettings),
    "lit_modules.baselines.floors:Floor": Method(settings.FloorSettings, learns=False, needs_model=False),
    "lit_modules.baselines.given:GivenAnswers": Method(settings.PredictionSettings, learns=False, needs_model=False),
    "lit_modules.recommenders.linear:LinearRanker": Method(rankers.LinearRankerSettings, needs_model=False),
    "lit_modules.recommenders.boosted:BoostedRanker": Method(rankers.BoostedRankerSettings, needs_model=False),
    "lit_modules.recommenders.sasrec:SasRec": Method(rankers.SasRecSettings, needs_model=False),
    "lit_modules.bundlers.clhe:Clhe": Method(settings.BundleModelSettings, needs_model=False),
    "lit_modules.bundlers.classic:MultiVae": Method(settings.BundleModelSettings, needs_model=False),
    "lit_modules.bundlers.classic:BiLstm": Method(settings.BundleModelSettings, needs_model=False),
    "lit_modules.bundlers.classic:HyperGraph": Method(settings.BundleModelSettings, needs_model=False),
}
"""By the path of its class. A test checks each against what the class itself declares."""


def declared_by(module: str) -> Method:
    system = named_class(module, named_class("lit_modules.system:System"))
    return Method(system.Settings, system.learns, system.needs_model)


def method_of(module: str) -> Method:
    return BUILT_IN.get(module) or declared_by(module)
