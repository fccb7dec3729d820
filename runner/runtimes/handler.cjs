// Runs a Node handler, as `node -e "$(cat handler.cjs)" module.function`. It speaks Lambda's Runtime API, and needs Node 18.
(() => {
  const crypto = require("node:crypto");
  const fs = require("node:fs");
  const http = require("node:http");
  const path = require("node:path");
  const { PassThrough } = require("node:stream");
  const { pathToFileURL } = require("node:url");

  const PRELUDE = "application/vnd.awslambda.http-integration-response";
  const STREAMS = Symbol("streams");
  const agent = new http.Agent({ keepAlive: true, noDelay: true });
  const { env } = process;

  // Nothing reseeds V8's generator or OpenSSL's from outside, so these draw from the kernel, which is reseeded.
  const kernel = fs.openSync("/dev/urandom", "r");
  const fill = (view) => {
    const bytes = ArrayBuffer.isView(view) ? new Uint8Array(view.buffer, view.byteOffset, view.byteLength) : new Uint8Array(view);
    for (let done = 0; done < bytes.length; ) done += fs.readSync(kernel, bytes, done, bytes.length - done, null);
    return view;
  };
  const words = new Uint32Array(1024);
  let drawn = words.length;
  Math.random = () => {
    if (drawn === words.length) [drawn] = [0, fill(words)];
    return ((words[drawn++] >>> 5) * 2 ** 26 + (words[drawn++] >>> 6)) / 2 ** 53;
  };
  const later = (value, callback) => (callback ? process.nextTick(callback, null, value) : value);
  const { randomFillSync, randomInt } = crypto;
  crypto.randomBytes = (size, callback) => later(fill(Buffer.alloc(size)), callback);
  crypto.randomFillSync = (view, offset = 0, size) => {
    // It checks the arguments.
    randomFillSync(view, offset, size);
    const each = view.BYTES_PER_ELEMENT ?? 1;
    const length = size === undefined ? view.byteLength - offset * each : size * each;
    fill(new Uint8Array(view.buffer ?? view, (view.byteOffset ?? 0) + offset * each, length));
    return view;
  };
  crypto.randomFill = (...args) => later(crypto.randomFillSync(...args.slice(0, -1)), args.at(-1));
  crypto.randomInt = (...args) => {
    const callback = typeof args.at(-1) === "function" ? args.pop() : undefined;
    randomInt(...args);
    const [low, high] = args.length === 1 ? [0, args[0]] : args;
    return later(low + Number(BigInt(`0x${crypto.randomBytes(16).toString("hex")}`) % BigInt(high - low)), callback);
  };
  crypto.randomUUID = () => {
    const bytes = crypto.randomBytes(16);
    [bytes[6], bytes[8]] = [(bytes[6] & 15) | 64, (bytes[8] & 63) | 128];
    return bytes.toString("hex").replace(/(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
  };
  Object.assign(crypto.webcrypto, { getRandomValues: fill, randomUUID: crypto.randomUUID });
  require("node:module").syncBuiltinESMExports();

  globalThis.awslambda = {
    streamifyResponse: (handler) => Object.assign(handler, { [STREAMS]: true }),
    HttpResponseStream: {
      from(stream, described) {
        stream.setContentType(PRELUDE);
        stream.write(Buffer.concat([Buffer.from(JSON.stringify(described)), Buffer.alloc(8)]));
        return stream;
      },
    },
  };

  /** Calls the Runtime API. `send` writes the request's body and ends it. */
  const call = (method, route, headers, send) =>
    new Promise((resolve, reject) => {
      const request = http.request(`http://${env.AWS_LAMBDA_RUNTIME_API}/2018-06-01/runtime/${route}`, { method, headers, agent });
      request.on("error", reject).on("response", (reply) => {
        const pieces = [];
        reply.on("data", (piece) => pieces.push(piece)).on("end", () => resolve([reply.headers, Buffer.concat(pieces)]));
      });
      Promise.resolve(send(request)).catch(reject);
    });
  const post = (route, body, kind = "application/json") => call("POST", route, { "Content-Type": kind }, (it) => it.end(body));

  /** Prints an error, and gives it in Lambda's form. */
  const report = (error) => {
    console.error(error);
    const [errorType, errorMessage] = [error?.name ?? "Error", error?.message ?? String(error)];
    return JSON.stringify({ errorType, errorMessage, trace: error?.stack?.split("\n") ?? [] });
  };

  /** Sends what a handler writes. A failure before its first byte is thrown, and a later one cuts the reply. */
  async function stream(route, write) {
    let kind = "application/octet-stream";
    const out = Object.assign(new PassThrough(), { setContentType: (type) => (kind = type) });
    out.on("error", () => {});
    Promise.resolve().then(() => write(out)).catch((error) => out.destroy(error));
    const pieces = out[Symbol.asyncIterator]();
    const first = await pieces.next();
    const headers = { "Content-Type": kind, "Lambda-Runtime-Function-Response-Mode": "streaming", "Transfer-Encoding": "chunked" };
    await call("POST", `${route}/response`, headers, async (request) => {
      try {
        for (let piece = first; !piece.done; piece = await pieces.next()) {
          await new Promise((sent) => request.write(piece.value, sent));
        }
      } catch (error) {
        report(error);
        request.addTrailers({ "Lambda-Runtime-Function-Error-Type": "Error" });
      }
      request.end();
    });
  }

  const contextOf = (headers) => ({
    awsRequestId: headers["lambda-runtime-aws-request-id"],
    invokedFunctionArn: headers["lambda-runtime-invoked-function-arn"],
    functionName: env.AWS_LAMBDA_FUNCTION_NAME,
    functionVersion: env.AWS_LAMBDA_FUNCTION_VERSION,
    memoryLimitInMB: env.AWS_LAMBDA_FUNCTION_MEMORY_SIZE,
    logGroupName: env.AWS_LAMBDA_LOG_GROUP_NAME,
    logStreamName: env.AWS_LAMBDA_LOG_STREAM_NAME,
    getRemainingTimeInMillis: () => Math.max(0, headers["lambda-runtime-deadline-ms"] - Date.now()),
  });

  /** One that takes a third argument may answer through it instead of returning. */
  const resultOf = (handler, event, context) =>
    new Promise((resolve, reject) => {
      const returned = handler(event, context, (error, result) => (error ? reject(error) : resolve(result)));
      if (handler.length < 3 || returned?.then) resolve(returned);
    });

  async function serve(exported, handler, headers, body) {
    const context = contextOf(headers);
    const route = `invocation/${context.awsRequestId}`;
    let result;
    try {
      if (headers["hotbed-hook"]) {
        drawn = words.length;
        await exported(headers["hotbed-hook"] === "restore" ? "afterRestore" : "beforeSnapshot")?.();
      } else {
        const event = JSON.parse(body.toString() || "{}");
        if (handler[STREAMS]) return await stream(route, (out) => handler(event, out, context));
        result = await resultOf(handler, event, context);
      }
      const sent = result instanceof Uint8Array ? result : (JSON.stringify(result) ?? "null");
      if (Buffer.byteLength(sent) > 6 << 20) throw new RangeError("a result may have 6 MiB, unless it is streamed");
      await post(`${route}/response`, sent, sent === result ? "application/octet-stream" : undefined);
    } catch (error) {
      await post(`${route}/error`, report(error));
    }
  }

  async function main() {
    const [, file, name] = /^(.*)[.:](.*)$/.exec(process.argv[1]);
    const found = ["js", "mjs", "cjs"].map((extension) => path.resolve(`${file}.${extension}`)).find(fs.existsSync);
    if (!found) throw new Error(`there is no ${file}.js, .mjs or .cjs in ${process.cwd()}`);
    const loaded = await import(pathToFileURL(found));
    const exported = (key) => loaded[key] ?? loaded.default?.[key];
    const handler = exported(name);
    if (typeof handler !== "function") throw new TypeError(`${path.basename(found)} exports no function ${name}`);
    const work = async () => {
      for (;;) await serve(exported, handler, ...(await call("GET", "invocation/next", { "Hotbed-Hook": 1 }, (it) => it.end())));
    };
    await Promise.all(Array.from({ length: Number(env.HOTBED_CONCURRENCY) }, work));
  }

  main().catch((error) => {
    report(error);
    process.exit(1);
  });
})();
