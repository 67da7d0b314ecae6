"""The parts that `run`, `soak`, `bisect` and `prune` work with, wired together once."""

from functools import cached_property, partial

from outlast._campaign.backends.registry import Backends
from outlast._campaign.backends.supervisors import Supervisors
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.fingerprints import Fingerprints
from outlast._campaign.config.inputs import Snapshot
from outlast._campaign.engine.attempts import Attempts
from outlast._campaign.engine.folders import Folders
from outlast._campaign.engine.ledger import Ledger
from outlast._campaign.engine.notify import Notifier
from outlast._campaign.engine.pipeline import Pipeline
from outlast._campaign.engine.plan import Plan
from outlast._campaign.engine.retire import Cleaner
from outlast._campaign.engine.source import Sources
from outlast._campaign.engine.tasks import Tasks
from outlast._campaign.engine.trash import Trash
from outlast._campaign.events import Emit, Event, Noted, Warned
from outlast._campaign.state.loading import Loader
from outlast._system import debug_log


class Engine:
    def __init__(self, campaign: Campaign, inputs: Snapshot, ledger: Ledger, lock: int, show: Emit) -> None:
        """`lock` is the open file that says that commands may be alive, and `show` is the console's listener."""
        self.campaign = campaign
        self.ledger = ledger
        self._inputs = inputs
        self._show = show
        self._log = debug_log.logger("events")
        self.tasks = Tasks(self.emit)
        self.supervisors = Supervisors(str(campaign.home), self.warn, [lock])
        self.backends = Backends(campaign.partitions, self.supervisors)
        self.notifier = Notifier(campaign, ledger, self.tasks, self.supervisors)
        self.trash = Trash(campaign.folder.trash, self.tasks, self.supervisors)
        self.sources = Sources(campaign, self.trash, self.supervisors, self.emit)
        self.loader = Loader(campaign, ledger)
        self.folders = Folders(campaign, self.trash, self.supervisors)
        attempts = Attempts(campaign, ledger, self.tasks, self.folders, self.backends, self.emit)
        self.pipeline = Pipeline(campaign, ledger, self.tasks, self.folders, attempts, self.emit)
        self.plan = Plan(campaign, ledger, self.loader, self.pipeline)
        self.cleaner = Cleaner(campaign, ledger, self.trash, self.pipeline)

    @cached_property
    def fingerprints(self) -> Fingerprints:
        fingerprints = Fingerprints(self.campaign, self._inputs, self.ledger)
        self.ledger.save(*fingerprints.to_save)
        return fingerprints

    def refresh(self, inputs: Snapshot | None = None) -> None:
        """Work out the fingerprints again, after the cells were listed anew or the inputs read again."""
        self._inputs = inputs or self._inputs
        vars(self).pop("fingerprints", None)

    def begin_sweep(self, kind: str) -> None:
        self.ledger.begin_sweep(kind, self.campaign.file.name)
        self.pipeline.reset()
        self.notifier.wake()

    def note(self, message: str) -> None:
        self.emit(Noted(message))

    def warn(self, message: str) -> None:
        self.emit(Warned(message))

    def emit(self, event: Event) -> None:
        """Tell all who listen. The console hears of nothing until what led to it has been committed."""
        if self._log:
            self._log("%.2000r", event)
        self.notifier.handle(event)
        self.ledger.after_commit(partial(self._show, event))
