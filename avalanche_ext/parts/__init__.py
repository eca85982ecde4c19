"""What a method is made of. docs/own_method.md shows how to write one."""

from avalanche_ext.inspection.roles import Role
from avalanche_ext.parts.flat_minima import FlatMinima
from avalanche_ext.parts.part import Part
from avalanche_ext.parts.rounded_changes import RoundedChanges
from avalanche_ext.parts.starts import BestStart
from avalanche_ext.parts.task import CurrentTask

__all__ = ["BestStart", "CurrentTask", "FlatMinima", "Part", "Role", "RoundedChanges"]
