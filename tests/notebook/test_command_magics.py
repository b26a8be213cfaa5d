"""Commands and intervals in the magics."""


def test_command_is_scheduled_edited_and_submitted(notebook):
    card = notebook("""%scheduleJob poll --command 'echo "$book $1"' --every 1h -p book=fx --paused -- first""")
    assert card.handle.view.job.schedule.describe() == "every hour"
    notebook("%editJob poll -- second")
    run = notebook("%runJob poll").handle
    run.result()
    assert "fx second" in run.log()
    assert notebook("%submitJob --command 'exit 3'").handle.wait().error == "The command exited with status 3."
