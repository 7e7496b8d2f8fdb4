import asyncio

from isolate.session.drivers.in_loop import run_async
from isolate.session.drivers.steps import Notifier, Wait, deadline_in


def test_a_deadline_holds_while_a_cancelled_operation_cleans_up():
    answers = []

    def operation():
        try:
            yield Wait(Notifier(), lambda: False)
        except asyncio.CancelledError:
            answers.append((yield Wait(Notifier(), lambda: False, deadline_in(0.001))))
            raise

    async def main():
        task = asyncio.create_task(run_async(operation()))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())
    assert answers == [False]
