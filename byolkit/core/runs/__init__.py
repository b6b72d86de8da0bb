"""A training run: its folder, clock, log and schedules. Nothing here knows a framework."""

from byolkit.core.runs.run import Run
from byolkit.core.runs.schedules import ema_schedule, learning_rate_schedule
from byolkit.core.runs.summary import Conclusion
