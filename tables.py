"""For scripts that import these from here. Nothing of ours does, since PyTables has the same module name."""

from common import Claim, Published, Row, Summary, Table, Value
