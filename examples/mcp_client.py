"""Start `isolate mcp` as an MCP host does, and call its tools as a model would."""

import asyncio
import sys

from mcp import Client, StdioServerParameters

PLOT = """
import matplotlib.pyplot as plt
amounts = [int(line) for line in open("amounts.txt")]
plt.plot(amounts)
sum(amounts)
"""


async def main():
    server = StdioServerParameters(command=sys.executable, args=["-m", "isolate", "mcp", "--timeout", "60"])
    async with Client(server) as client:
        await client.call_tool("write_file", {"path": "amounts.txt", "content": "120\n80\n30\n"})
        text, image = (await client.call_tool("run_code", {"code": PLOT})).content
        print("total:", text.text)
        print("plot:", image.mime_type)


asyncio.run(main())
