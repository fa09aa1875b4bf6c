"""`acpc_screen`: a low invariance radius (IR) together with a high separation rate (SR)."""

from robustgate.checks.base import Finding, Setup
from robustgate.checks.screen.details import ScreenDetails
from robustgate.checks.screen.settings import Screen


class AcpcScreen(Screen):
    def evaluate(self, setup: Setup) -> Finding[ScreenDetails]:
        from robustgate.checks.screen.judging import judge_screen, sources_of

        runner, windows, reference = sources_of(self, setup)
        setup.ran_on(runner)
        return judge_screen(self, runner, windows, reference)
