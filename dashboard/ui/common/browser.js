// What Streamlit cannot do from Python. browser.py calls these functions and says why they exist.
// private_streamlit.py lists what they rely on, and has the selectors.

const FIRST_RETRY_MS = 3000; // before asking again: a request is lost if the connection is down
const OUT_OF_VIEW_MS = 5000; // between redraws of a part that is scrolled out of view
const RECHECK_MS = 200; // between looks at a part that cannot or need not be redrawn yet
const HALF_A_FRAME_MS = 8; // at 60 frames a second

// State of the whole page. It is on `window`, since this module may be evaluated more than once.
const page = (window.actlab ??= {
  settings: null, // the data that `install` was given
  timerCallbacks: new Map(), // of Streamlit's timers, by period in ms
  pacedPeriods: new Set(), // of the timers that `pace` fires in Streamlit's place
  missing: new Set(), // the things that this Streamlit turned out not to have
});

// Prepares the page, once.
function install({ data, parentElement: host, setStateValue }) {
  if (page.settings) return;
  page.settings = data;
  for (const selector of Object.values(data.selectors)) {
    if (!host.closest(selector)) reportMissing(`the element ${selector}`);
  }
  interceptTimers();
  interceptHistory(data);

  let connections = 0;
  const rerunPage = () => setStateValue("value", ++connections);
  // After a lost connection, Streamlit reruns only if it knows that the page was busy. If the loss
  // came just as a rerun began, it does not know. The page would stay blank, with its jobs parked.
  onReconnect(host.closest(data.selectors.app), data.connectionAttribute, rerunPage);
  rerunPage(); // this starts the timers again, now where they can be seen
}

// Shows a banner. It is plain DOM, so that it depends on nothing in Streamlit.
function reportMissing(name) {
  page.missing.add(name);
  if (!page.banner) {
    page.banner = document.body.appendChild(document.createElement("div"));
    page.banner.setAttribute("role", "alert");
    page.banner.style.cssText = `position: fixed; inset: auto 0 0; z-index: 2147483647;
      padding: 12px 20px; background: #a3202a; color: white; font: 15px sans-serif`;
  }
  const names = [...page.missing].join("; ");
  page.banner.textContent = page.settings.missingMessage.replace("NAMES", names);
}

// Notes the callback of every timer, and keeps a timer from firing while `pace` does that for it.
function interceptTimers() {
  const startTimer = window.setInterval;
  window.setInterval = (callback, ms, ...args) => {
    const period = Math.round(ms);
    page.timerCallbacks.set(period, callback);
    return startTimer(() => {
      if (!page.pacedPeriods.has(period)) callback(...args);
    }, ms);
  };
}

// Makes a new address on the same page replace the old one, so that Back leaves the page.
function interceptHistory({ pathWithHistory, pathByParameter }) {
  history.pushState = (state, title, url) => {
    const { pathname: path, searchParams: link } = new URL(url, location);
    const samePage = path === location.pathname;
    // A new page's link can arrive before its path, and would spoil the entry that Back returns to.
    const [, pathOfLink] = pathByParameter.find(([name]) => link.has(name)) ?? [];
    if (samePage && pathOfLink && !path.endsWith(pathOfLink)) return;

    const replaces = samePage && !path.endsWith(pathWithHistory);
    const write = replaces ? History.prototype.replaceState : History.prototype.pushState;
    write.call(history, state, title, url);
  };
}

function onReconnect(app, attribute, callback) {
  if (!app) return; // `install` has reported it
  const observer = new MutationObserver(() => {
    if (app.getAttribute(attribute) === "CONNECTED") callback();
  });
  observer.observe(app, { attributeFilter: [attribute] });
}

function isOutOfView(container) {
  if (!container) return false; // `install` has reported it
  const box = container.getBoundingClientRect();
  return box.bottom < 0 || box.top > innerHeight;
}

// Runs after each redraw of a ticking part, and asks for the next one by firing Streamlit's timer.
// A trigger would not do: it is sent in one batch with any click beside it, which is then lost.
function pace({ data, parentElement: host }) {
  const { intervalMs, timerPeriodMs: period, expectsTimer } = data;
  if (expectsTimer && !page.timerCallbacks.has(period)) {
    reportMissing("a setInterval timer for each fragment");
  }
  const pacing = (host.pacing ??= { askedAt: performance.now() }); // outlasts this redraw
  let retryMs = FIRST_RETRY_MS;

  // Waiting for an animation frame as well means that the last redraw has been painted.
  function askAfter(ms) {
    pacing.timeout = setTimeout(() => (pacing.frame = requestAnimationFrame(ask)), ms);
  }
  function ask(now) {
    const requestRedraw = page.timerCallbacks.get(period);
    const askedLately = now - pacing.askedAt < OUT_OF_VIEW_MS;
    const canWait = askedLately && isOutOfView(host.closest(data.container));
    if (canWait || !requestRedraw) return askAfter(RECHECK_MS);
    pacing.askedAt = now;
    requestRedraw();
    askAfter(retryMs); // the redraw calls `pace` again, which cancels this
    retryMs *= 2; // the browser may only be slow, and each request adds to its unread messages
  }
  function stop() {
    clearTimeout(pacing.timeout);
    cancelAnimationFrame(pacing.frame);
    page.pacedPeriods.delete(period);
  }

  stop();
  page.pacedPeriods.add(period);
  const dueAt = pacing.askedAt + intervalMs;
  askAfter(dueAt - performance.now() - HALF_A_FRAME_MS); // early, and so on average on time
  return stop; // Streamlit calls this when the part is removed
}

// Sends the `data-pick` of whatever is clicked in the container. It follows presses and releases:
// a redraw between the two replaces the element, and the browser then sends no click.
function reportClicks({ data, parentElement: host, setTriggerValue }) {
  const container = host.closest(data.container);
  if (!container) return; // `install` has reported it
  const pickOf = (event) => event.target.closest("[data-pick]")?.dataset.pick;
  function send(pick) {
    if (pick) setTriggerValue("value", pick);
  }
  container.onpointerdown = (event) => {
    host.pressedPick = event.button === 0 ? pickOf(event) : undefined;
  };
  container.onpointerup = (event) => {
    if (pickOf(event) === host.pressedPick) send(host.pressedPick);
  };
  container.onclick = (event) => {
    const byKeyboard = event.detail === 0;
    if (byKeyboard) send(pickOf(event));
  };
}

const JOBS = { install, pace, reportClicks };

export default (component) => JOBS[component.data.job](component);
