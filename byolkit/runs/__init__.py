"""A training run: its folder, clock, log and schedules. Nothing here knows a framework."""

from byolkit.runs.run import Run
from byolkit.runs.schedules import ema_schedule, learning_rate_schedule
from byolkit.runs.summary import Conclusion
