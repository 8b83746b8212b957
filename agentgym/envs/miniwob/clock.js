// Gives the page a clock that moves only when it is told to, so that real time changes nothing.
{
  const START = Date.UTC(2017, 0, 1, 12);
  const FRAME_MS = 20;
  const RealDate = Date;
  const realFrame = requestAnimationFrame.bind(window);
  const timers = new Map();
  let elapsed = 0;
  let lastId = 0;

  const now = () => START + elapsed;
  RealDate.now = now;
  performance.now = () => elapsed;
  window.Date = new Proxy(RealDate, {
    construct: (target, values) => (values.length ? new target(...values) : new target(now())),
    apply: (target) => new target(now()).toString(),
  });

  function schedule(callback, delay, values, repeats) {
    const wait = Math.max(Number(delay) || 0, 1);
    timers.set(++lastId, { callback, values, wait, repeats, due: elapsed + wait });
    return lastId;
  }
  window.setTimeout = (callback, delay, ...values) => schedule(callback, delay, values, false);
  window.setInterval = (callback, delay, ...values) => schedule(callback, delay, values, true);
  window.requestAnimationFrame = (callback) => schedule(() => callback(elapsed), FRAME_MS, [], false);
  window.webkitRequestAnimationFrame = window.requestAnimationFrame;
  window.clearTimeout = window.clearInterval = window.cancelAnimationFrame = (id) => void timers.delete(id);

  function firstDue(end) {
    let first = null;
    for (const [id, timer] of timers) {
      if (timer.due <= end && (first === null || timer.due < timers.get(first).due)) first = id;
    }
    return first;
  }

  agentgym.advance = (milliseconds) => {
    const end = elapsed + milliseconds;
    for (let id = firstDue(end); id !== null; id = firstDue(end)) {
      const timer = timers.get(id);
      elapsed = timer.due;
      timer.due += timer.wait;
      if (!timer.repeats) timers.delete(id);
      try {
        timer.callback.apply(window, timer.values);
      } catch (error) {
        reportError(error); // as with a real timer, the others still run
      }
    }
    elapsed = end;
  };

  agentgym.nextRealFrame = () => new Promise(realFrame);
}
