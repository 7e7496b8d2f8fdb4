// The driver for JavaScript: see inside.py for the descriptors.
//
// Cells run in the REPL mode of V8's inspector, as in a browser's console. That allows `await` at the top
// level, and lets a later cell declare a `let` or `const` again.
(() => {
  "use strict";
  const [WAKE, ANSWERS, CELL] = [240, 241, 242];
  const MAX_DEPTH = 100;
  const { AsyncLocalStorage, createHook } = require("async_hooks");
  const fs = require("fs");
  const util = require("util");
  const vm = require("vm");
  const session = new (require("inspector").Session)();
  const handOver = Symbol.for("isolate.driver");
  const { Buffer, process, setImmediate, clearTimeout, clearImmediate } = globalThis;

  // The format of shared/plain.py.

  function head(tag, size) {
    const bytes = Buffer.alloc(5, tag);
    bytes.writeUInt32BE(size, 1);
    return bytes;
  }

  function encode(value, parts, depth) {
    const sized = (tag, body) => parts.push(head(tag, body.length), body);
    if (value === null || value === undefined) parts.push(head("n", 0));
    else if (typeof value === "boolean") parts.push(head("b", Number(value)));
    else if (typeof value === "string") sized("s", Buffer.from(value));
    else if (typeof value === "bigint" || (Number.isSafeInteger(value) && !Object.is(value, -0))) {
      const size = (value.toString(16).length >> 1) + 1;
      sized("i", Buffer.from(BigInt.asUintN(8 * size, BigInt(value)).toString(16).padStart(2 * size, "0"), "hex"));
    } else if (typeof value === "number") {
      const body = Buffer.alloc(8);
      body.writeDoubleBE(value);
      sized("f", body);
    } else if (value instanceof Uint8Array) sized("y", value);
    else if (!depth) throw new TypeError("nested too deep");
    else if (Array.isArray(value)) {
      parts.push(head("l", value.length));
      for (const item of value) encode(item, parts, depth - 1);
    } else if (typeof value === "object" && [Object.prototype, null].includes(Object.getPrototypeOf(value))) {
      const entries = Object.entries(value);
      parts.push(head("d", entries.length));
      for (const entry of entries) for (const half of entry) encode(half, parts, depth - 1);
    } else throw new TypeError("not plain data");
    if (parts.length > 4e6) throw new RangeError("too many items");
    return parts;
  }

  function answer(exitCode, record) {
    let body;
    try {
      body = Buffer.concat(encode(record, [], MAX_DEPTH));
    } catch (problem) {
      return answer(exitCode, { text: record.text, truncated: problem instanceof RangeError });
    }
    fs.writeFileSync(ANSWERS, Buffer.concat([Buffer.from(`${exitCode} ${body.length}\n`), body]));
  }

  // Running a cell.

  const owner = new AsyncLocalStorage();
  let current = null;
  let count = 0;

  function post(method, parameters, then) {
    session.post(method, parameters, (error, reply) => then(error ? { error } : reply));
  }

  // The inspector gives a description of a value, and this gets the value itself.
  function real({ objectId, value, unserializableValue }) {
    let found;
    globalThis[handOver] = (given) => (found = given);
    if (objectId) {
      const functionDeclaration = "function () { 'use strict'; globalThis[Symbol.for('isolate.driver')](this) }";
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
    const lines = util.inspect(error).split("\n");
    const kept = lines.filter((line) => !/^\s+at .*(isolate:driver|node:(inspector|vm|async_hooks|internal\/vm)|\[eval\])/.test(line));
    if (error.name === "SyntaxError" && where) kept.splice(1, kept.length, `    at ${where}`);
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
    } catch (error) {
      [exitCode, record] = [1, { error: ["Error", "the result cannot be shown", "Error: the result cannot be shown\n"] }];
    }
    session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
    answer(exitCode, record);
  }

  function conclude(cell, { result, exceptionDetails: thrown, error }) {
    if (error || cell.interrupted) return interrupt(cell);
    const value = real(thrown ? thrown.exception || {} : result);
    const where = thrown && !thrown.stackTrace && `${cell.name}:${thrown.lineNumber + 1}:${thrown.columnNumber + 1}`;
    const fail = (error) => finish(cell, 1, () => ({ error: describe(error, where) }));
    const show = (value) => finish(cell, 0, () => (value === undefined ? {} : { text: util.inspect(value), value }));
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

  function run() {
    const [variables, env, ...code] = fs.readFileSync(CELL, "utf8").split("\0");
    const cell = (current = { name: `<cell-${++count}>`, timers: new Map(), environment: [] });
    for (const [name, text] of Object.entries(env ? vm.runInThisContext(`(${env})`) : {})) {
      cell.environment.push([name, process.env[name]]);
      process.env[name] = text;
    }
    const expression = `${code.join("\0")}\n//# sourceURL=${cell.name}`;
    const parameters = { expression, replMode: true, objectGroup: "cell" };
    const start = () => {
      for (const [name, value] of Object.entries(variables ? vm.runInThisContext(`(${variables})`) : {})) bind(name, value);
      post("Runtime.evaluate", parameters, (reply) => setImmediate(conclude, cell, reply));
    };
    owner.enterWith(cell);
    try {
      // Only this way does an interrupt stop code that never yields.
      vm.runInNewContext("start()", { start }, { breakOnSigint: true, filename: "isolate:driver" });
    } catch (error) {
      if (error && error.code === "ERR_SCRIPT_EXECUTION_INTERRUPTED") interrupt(cell);
      else finish(cell, 1, () => ({ error: describe(error) }));
    }
  }

  // An earlier `let` or `const` of that name would hide a property of the global object.
  function bind(name, value) {
    globalThis[handOver] = value;
    const declare = (kind, otherwise) => {
      const expression = `${kind} ${name} = globalThis[Symbol.for("isolate.driver")]`;
      post("Runtime.evaluate", { expression, replMode: true }, (reply) => reply.exceptionDetails && otherwise());
    };
    declare("var", () => {});
    delete globalThis[handOver];
  }

  // A timeout ends the timers that its cell set, and with them any loop that awaits one.
  const clearers = { Timeout: clearTimeout, Immediate: clearImmediate };
  createHook({
    init(id, type, trigger, resource) {
      if (clearers[type] && current && owner.getStore() === current) current.timers.set(id, [resource, clearers[type]]);
    },
  }).enable();

  for (const stream of [process.stdout, process.stderr]) stream._handle?.setBlocking?.(true);
  process.on("SIGINT", () => interrupt(current));
  process.on("uncaughtException", (error) => {
    if (current && owner.getStore() === current) finish(current, 1, () => ({ error: describe(error) }));
    else process.stderr.write(describe(error)[2]);
  });
  session.connect();
  new (require("net").Socket)({ fd: WAKE, writable: false }).on("data", run);
  answer(0, {});
})();
