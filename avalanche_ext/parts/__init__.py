"""What a method is made of. docs/own_method.md shows how to write one."""

from avalanche_ext.engine.part import Part
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.inspection.roles import Role
from avalanche_ext.methods.osn.flat_minima import FlatMinima
from avalanche_ext.methods.plus.rounded_changes import RoundedChanges
from avalanche_ext.methods.plus.starts import BestStart

__all__ = ["BestStart", "CurrentTask", "FlatMinima", "Part", "Role", "RoundedChanges"]
