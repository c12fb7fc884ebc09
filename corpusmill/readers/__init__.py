"""From a source's files to batches of text. `plan.plan_reading` is the way in."""
