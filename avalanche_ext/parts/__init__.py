"""What a method is made of. docs/own_method.md shows how to write one."""

from avalanche_ext.arguments import Amount, Count, Positive, Share, ShareOrZero
from avalanche_ext.core.subspace import InputGram
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.inspection.roles import Role
from avalanche_ext.methods.osn.flat_minima import FlatMinima
from avalanche_ext.methods.osn.masks import Subnetworks
from avalanche_ext.methods.plus.rounded_changes import RoundedChanges
from avalanche_ext.methods.plus.starts import BestStart
from avalanche_ext.methods.statistics import FitStatistics
from avalanche_ext.methods.stil.bases import Bases
from avalanche_ext.methods.stil.constraint import Constraint
from avalanche_ext.methods.stil.projection import OrthogonalSteps

__all__ = ["BestStart", "CurrentTask", "FitStatistics", "FlatMinima", "Part", "Role", "RoundedChanges", "Subnetworks"]
__all__ += ["Bases", "Constraint", "InputGram", "OrthogonalSteps"]  # for projection methods
__all__ += ["Amount", "Count", "Positive", "Share", "ShareOrZero"]  # types of arguments, which are checked
