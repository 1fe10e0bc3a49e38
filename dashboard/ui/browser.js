// What Streamlit cannot do from Python. See browser.py.

const RETRY_MS = 3000; // a request is lost if the connection is down
const UNSEEN_MS = 5000; // between redraws of a part that is scrolled out of view

// By their period: the callbacks of Streamlit's timers, and those of them that `pace` now calls.
const timers = (window.actlabTimers ??= { callbacks: new Map(), paced: new Set() });

function install({ data, setTriggerValue }) {
  if (timers.installed) return;
  timers.installed = true;
  const start = setInterval;
  window.setInterval = (callback, ms, ...rest) => {
    const period = Math.round(ms);
    timers.callbacks.set(period, callback);
    return start(() => timers.paced.has(period) || callback(...rest), ms);
  };
  history.pushState = (state, title, url) => {
    const { pathname: path, searchParams: link } = new URL(url, location);
    const same = path === location.pathname;
    // A new page's link can arrive before its path, and would spoil the entry that Back returns to.
    const owner = data.owners.find(([name]) => link.has(name));
    if (same && owner && !path.endsWith(owner[1])) return;
    const replaces = same && !path.endsWith(data.stepwise);
    History.prototype[replaces ? "replaceState" : "pushState"].call(history, state, title, url);
  };
  setTriggerValue("value", true); // a rerun starts the timers again
}

// A trigger would not do: it is sent in one batch with any click beside it, which is then lost.
function pace({ data, parentElement: host }) {
  const own = (host.pace ??= { asked: performance.now() });
  const after = (ms) => (own.timer = setTimeout(() => (own.frame = requestAnimationFrame(ask)), ms));
  function ask(now) {
    const part = host.closest("[data-testid=stVerticalBlock]").getBoundingClientRect();
    const unseen = (part.bottom < 0 || part.top > innerHeight) && now - own.asked < UNSEEN_MS;
    if (unseen || !timers.callbacks.has(data.period)) return after(200);
    own.asked = now;
    timers.callbacks.get(data.period)();
    after(RETRY_MS);
  }
  function stop() {
    clearTimeout(own.timer);
    cancelAnimationFrame(own.frame);
    timers.paced.delete(data.period);
  }
  stop();
  timers.paced.add(data.period);
  after(own.asked + data.ms - performance.now() - 8); // half a frame early, on average on time
  return stop;
}

// A redraw between press and release replaces the element, and the browser then sends no click.
function picks({ parentElement: host, setTriggerValue }) {
  const part = host.closest("[data-testid=stVerticalBlock]");
  const picked = (event) => event.target.closest("[data-pick]")?.dataset.pick;
  const send = (value) => value && setTriggerValue("value", value);
  part.onpointerdown = (event) => (host.pressed = event.button === 0 && picked(event));
  part.onpointerup = (event) => picked(event) === host.pressed && send(host.pressed);
  part.onclick = (event) => event.detail === 0 && send(picked(event)); // from the keyboard
}

export default (component) => ({ install, pace, picks })[component.data.job](component);
