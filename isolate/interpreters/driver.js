// The driver for JavaScript: see inside.py for the descriptors. `load` imports a module.
//
// Cells run in the REPL mode of V8's inspector, as in a browser's console. That allows `await` at the top
// level, and lets a later cell declare a `let` or `const` again.
(load) => {
  "use strict";
  const [WAKE, ANSWERS, CELL] = [240, 241, 242];
  const [MAX_DEPTH, MOST_ITEMS] = [100, 1e6];
  const { AsyncLocalStorage, createHook } = require("async_hooks");
  const fs = require("fs");
  const util = require("util");
  const vm = require("vm");
  const session = new (require("inspector").Session)();
  const handOver = "isolate.driver";
  // A cell may declare any of these names, as in `const { Map } = require("immutable")`.
  const { Buffer, process, setImmediate, clearTimeout, clearImmediate } = globalThis;
  const { Array, BigInt, Boolean, Error, Map, Number, Object, RangeError, String, TypeError } = globalThis;
  const { Atomics, Int32Array, SharedArrayBuffer, Uint8Array } = globalThis;

  // The format of shared/plain.py.

  function encode(record) {
    let [out, end, items] = [Buffer.alloc(256), 0, 0];
    function put(tag, size, body = []) {
      const needed = end + 5 + body.length;
      if (needed > out.length) out = Buffer.concat([out], 2 * needed);
      out.write(tag, end);
      out.set(body, out.writeUInt32BE(size, end + 1));
      end = needed;
    }
    const sized = (tag, body) => put(tag, body.length, body);
    function write(value, depth) {
      if (++items > MOST_ITEMS) throw new RangeError("too many items");
      if (value === null || value === undefined) put("n", 0);
      else if (typeof value === "boolean") put("b", Number(value));
      else if (typeof value === "string") sized("s", Buffer.from(value));
      else if (typeof value === "bigint" || Number.isSafeInteger(value)) {
        const size = (value.toString(16).length >> 1) + 1;
        const digits = BigInt.asUintN(8 * size, BigInt(value)).toString(16);
        sized("i", Buffer.from(digits.padStart(2 * size, "0"), "hex"));
      } else if (typeof value === "number") {
        const body = Buffer.allocUnsafe(8);
        body.writeDoubleBE(value);
        sized("f", body);
      } else if (value instanceof Uint8Array) sized("y", value);
      else if (!depth) throw new TypeError("nested too deep");
      else if (Array.isArray(value)) {
        put("l", value.length);
        for (const item of value) write(item, depth - 1);
      } else if ([Object.prototype, null].includes(Object.getPrototypeOf(value))) {
        const entries = Object.entries(value);
        put("d", entries.length);
        for (const entry of entries) for (const half of entry) write(half, depth - 1);
      } else throw new TypeError("not plain data");
    }
    write(record, MAX_DEPTH);
    return out.subarray(0, end);
  }

  function answer(exitCode, record) {
    let body;
    try {
      body = encode(record);
    } catch (problem) {
      return answer(exitCode, { text: record.text, truncated: problem instanceof RangeError });
    }
    fs.writeFileSync(ANSWERS, Buffer.concat([Buffer.from(`\0${exitCode} ${body.length}\n`), body]));
  }

  // Running a cell.

  const owner = new AsyncLocalStorage();
  const starter = new vm.Script("start()", { filename: "isolate:driver" });
  const starterContext = vm.createContext();
  let current = null;
  let count = 0;

  // The inspector gives a description of a value, and this gets the value itself.
  function real({ objectId, value, unserializableValue }) {
    let found;
    globalThis[handOver] = (given) => (found = given);
    if (objectId) {
      const functionDeclaration = `function () { "use strict"; globalThis["${handOver}"](this) }`;
      session.post("Runtime.callFunctionOn", { objectId, functionDeclaration });
    } else found = unserializableValue ? vm.runInThisContext(unserializableValue) : value;
    delete globalThis[handOver];
    return found;
  }

  function describe(error, where) {
    if (!util.types.isNativeError(error) && !(error instanceof Error)) {
      const text = typeof error === "string" ? error : util.inspect(error);
      return ["Error", text, `Uncaught ${text}\n`];
    }
    const isOurs = (line) => /^\s+at .*\b(isolate:driver|node:|events\.js)/.test(line);
    const kept = util.inspect(error).split("\n").filter((line) => !isOurs(line));
    // A cell that does not parse has no stack of its own.
    if (error.name === "SyntaxError" && where && kept.length === 1) kept.push(`    at ${where}`);
    return [String(error.name), String(error.message), kept.join("\n") + "\n"];
  }

  function finish(cell, exitCode, describeIt) {
    if (current !== cell) return;
    current = null;
    for (const [name, text] of cell.environment) {
      if (text === undefined) delete process.env[name];
      else process.env[name] = text;
    }
    let record;
    try {
      record = describeIt();
    } catch {
      [exitCode, record] = [1, { error: describe("the result cannot be shown") }];
    }
    session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
    answer(exitCode, record);
  }

  function conclude(cell, reply) {
    if (!reply || cell !== current) return interrupt(cell);
    const { result, exceptionDetails: thrown } = reply;
    const value = real(thrown ? thrown.exception || {} : result);
    const where = thrown && !thrown.stackTrace && `${cell.name}:${thrown.lineNumber + 1}`;
    const fail = (error) => finish(cell, 1, () => ({ error: describe(error, where) }));
    const show = (last) =>
      finish(cell, 0, () => (last === undefined ? {} : { text: util.inspect(last), value: last }));
    // What is due already, such as the news of a rejection that nothing handles, still belongs to this cell.
    if (thrown) setImmediate(fail, value);
    else if (util.types.isPromise(value)) value.then((settled) => setImmediate(show, settled), fail);
    else setImmediate(show, value);
  }

  function interrupt(cell) {
    if (!cell || cell !== current) return;
    for (const [timer, clear] of cell.timers.values()) clear(timer);
    finish(cell, 1, () => ({ error: ["KeyboardInterrupt", "", "KeyboardInterrupt\n"] }));
  }

  const entriesOf = (literal) => (literal ? Object.entries(vm.runInThisContext(`(${literal})`)) : []);

  // Only this way does an interrupt stop code that never yields.
  const interruptibly = (start) =>
    starter.runInContext(Object.assign(starterContext, { start }), { breakOnSigint: true });
  const wasInterrupted = (error) => error?.code === "ERR_SCRIPT_EXECUTION_INTERRUPTED";

  // Node saves an interrupt that just missed one such call for the next.
  function forgetInterrupts() {
    try {
      interruptibly(() => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 30));
    } catch (error) {
      if (wasInterrupted(error)) forgetInterrupts();
    }
  }

  function run(flags) {
    if (flags & 4) forgetInterrupts();
    const [code, variables, env] = fs.readFileSync(CELL, "utf8").split("\0");
    const cell = (current = { name: `<cell-${++count}>`, timers: new Map(), environment: [] });
    for (const [name, text] of entriesOf(env)) {
      cell.environment.push([name, process.env[name]]);
      process.env[name] = text;
    }
    const start = () => {
      for (const [name, value] of entriesOf(variables)) bind(name, value);
      const expression = `${withoutImports(code)}\n//# sourceURL=${cell.name}`;
      const parameters = { expression, replMode: true, objectGroup: "cell" };
      session.post("Runtime.evaluate", parameters, (error, reply) => setImmediate(conclude, cell, reply));
    };
    let stdin; // the last cell's has ended
    const get = () => stdin || (stdin = fs.createReadStream(null, { fd: 0, autoClose: false }));
    Object.defineProperty(process, "stdin", { get, configurable: true });
    owner.enterWith(cell);
    try {
      interruptibly(start);
    } catch (error) {
      if (wasInterrupted(error)) interrupt(cell);
      else finish(cell, 1, () => ({ error: describe(error) }));
    }
  }

  function bind(name, value) {
    const isBound = () => Object.is(vm.runInThisContext(name), value);
    try {
      globalThis[name] = globalThis[handOver] = value;
      // An earlier `let` or `const` hides that property, and only the same kind can take its place.
      for (const kind of ["let", "const"]) {
        const expression = `${kind} ${name} = globalThis["${handOver}"]`;
        if (!isBound()) session.post("Runtime.evaluate", { expression, replMode: true, objectGroup: "cell" });
      }
      if (isBound()) return;
    } catch {
      // A reserved word.
    } finally {
      delete globalThis[handOver];
    }
    throw new TypeError(`variables: "${name}" cannot be given a value`);
  }

  // The inspector's scripts cannot import. So each `import` becomes a call of a function from this script.
  Object.defineProperty(globalThis, "__load", { value: load });
  const IMPORT =
    /(?<![.\w$])import(?=\s*\()|(?<=^|;)\s*import\b\s*(?:([\w$\s,*{}]+?)\s*from\s*)?("[^"\n]*"|'[^'\n]*')/gm;

  function asCall(whole, names, module) {
    if (!module) return "__load";
    const [, first, all, some] = /^([\w$]+)?[\s,]*(?:\*\s*as\s+([\w$]+)|\{([^}]*)\})?/.exec(names || "");
    const patterns = [first && `{ default: ${first} }`, all, some && `{ ${some.replace(/\s+as\s+/g, ": ")} }`];
    const calls = patterns.filter(Boolean).map((pattern) => `var ${pattern} = await __load(${module});`);
    const [before, lines] = [/^\s*/.exec(whole)[0], whole.trimStart().split("\n").length - 1];
    return before + (calls.join("").replace(/\n/g, " ") || `void await __load(${module});`) + "\n".repeat(lines);
  }

  function withoutImports(code) {
    // A stray character before a match is a syntax error, unless the match is in a text or a comment.
    const isCode = (at) => {
      const spoiled = code.replace(IMPORT, (...match) => {
        const call = asCall(...match);
        return match[3] === at ? call.replace("__load", "@") : call;
      });
      try {
        return !new vm.Script(`async () => {${spoiled.replace(/^#!/, "//")}\n}`);
      } catch {
        return true;
      }
    };
    return code.replace(IMPORT, (...match) => (isCode(match[3]) ? asCall(...match) : match[0]));
  }

  // A timeout ends the timers that its cell set, and with them any loop that awaits one.
  const clearers = { Timeout: clearTimeout, Immediate: clearImmediate };
  createHook({
    init(id, type, trigger, resource) {
      if (clearers[type] && owner.getStore() === current) current?.timers.set(id, [resource, clearers[type]]);
    },
    after(id) {
      if (current?.timers.has(id) && !current.timers.get(id)[0]._repeat) current.timers.delete(id);
    },
  }).enable();

  // A stream has state, and one that is interrupted in the middle of a write never writes again.
  for (const stream of [process.stdout, process.stderr]) {
    stream._handle?.setBlocking?.(true);
    stream.write = (chunk, ...rest) => {
      fs.writeFileSync(stream.fd, chunk, typeof rest[0] === "string" ? rest[0] : "utf8");
      if (typeof rest[rest.length - 1] === "function") process.nextTick(rest.pop());
      return true;
    };
  }
  process.on("SIGINT", () => interrupt(current));
  process.on("uncaughtException", (error) => {
    if (current && owner.getStore() === current) finish(current, 1, () => ({ error: describe(error) }));
    else process.stderr.write(describe(error)[2]);
  });
  session.connect();
  // Not at once: an interrupt that came too late for the last cell may still be waiting.
  const wake = new (require("net").Socket)({ fd: WAKE, writable: false });
  wake.on("data", (digit) => setImmediate(run, Number(digit.toString())));
  answer(0, {});
};
