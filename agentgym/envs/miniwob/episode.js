// Starts a page's episode, keeps the agent on the page, and does what the mouse and the keys cannot.
{
  const POLICY = "default-src 'none'; img-src file: data:; font-src file: data:; style-src file: 'unsafe-inline'; form-action 'none'";
  // A caret blinks in real time, and a pressed spin button repeats in it.
  const STYLE = `
    * { caret-color: transparent !important }
    ::-webkit-inner-spin-button, #reward-display, #click-canvas, #sync-task-cover { display: none !important }`;
  const loadedPictures = new Set();

  // Some pages draw numbers as they load, before the episode is seeded.
  let state = 1;
  Math.random = () => (state = (state * 48271) % 2147483647) / 2147483647;

  addEventListener("click", (event) => event.target.closest?.("a[href]") && event.preventDefault());
  addEventListener("submit", (event) => event.preventDefault());
  addEventListener("dragstart", (event) => event.preventDefault());

  // A drop-down's own menu is outside the page, where no screenshot shows it, so it stays shut.
  for (const type of ["mousedown", "keypress"]) {
    addEventListener(type, (event) => {
      if (!agentgym.isDropDown(event.target)) return;
      event.preventDefault();
      event.target.focus();
    });
  }

  function addToHead(tag, properties) {
    document.head.append(Object.assign(document.createElement(tag), properties));
  }

  agentgym.start = (seed) => {
    addToHead("style", { textContent: STYLE });
    addToHead("meta", { httpEquiv: "Content-Security-Policy", content: POLICY }); // no further script can run
    document.documentElement.spellcheck = false;
    Math.seedrandom(seed);
    core.setDataMode("train"); // as the package does by default
    core.startEpisodeReal();
    clearTimeout(core.EP_TIMER); // the time limit
    core.clearTimer();
  };

  function pictureAddresses() {
    const addresses = [...document.images].map((image) => image.src);
    for (const node of document.body.querySelectorAll("*")) {
      const style = getComputedStyle(node);
      for (const match of `${style.content} ${style.backgroundImage}`.matchAll(/url\("(.*?)"\)/g)) addresses.push(match[1]);
    }
    return addresses;
  }

  async function loadPictures() {
    for (const src of pictureAddresses()) {
      if (!src || loadedPictures.has(src)) continue;
      loadedPictures.add(src);
      await Object.assign(new Image(), { src }).decode().catch(() => {}); // a missing picture stays missing
    }
  }

  async function settle() {
    await loadPictures();
    await agentgym.nextRealFrame(); // which delivers scroll and hover events
    for (const animation of document.getAnimations()) {
      if (animation.effect.getComputedTiming().endTime === Infinity) animation.cancel();
      else animation.finish();
    }
  }

  agentgym.observe = async (milliseconds) => {
    await settle();
    if (!WOB_DONE_GLOBAL) agentgym.advance(milliseconds);
    await settle();
    const said = core.getUtterance();
    return {
      instruction: said.utterance ?? said,
      elements: agentgym.elements(),
      raw_reward: WOB_DONE_GLOBAL ? Number(WOB_RAW_REWARD_GLOBAL) : null,
    };
  };

  function choose(option) {
    const list = option.closest("select");
    option.selected = list.multiple ? !option.selected : true;
    list.focus();
    for (const type of ["input", "change"]) list.dispatchEvent(new Event(type, { bubbles: true }));
  }

  // Returns where to click the element, "chosen" for an option, which needs no click, or null if it is not there.
  agentgym.approach = (ref) => {
    const node = agentgym.byRef(ref);
    if (!node) return null;
    if (node.matches("option")) {
      choose(node);
      return "chosen";
    }
    node.scrollIntoView({ block: "nearest", inline: "nearest" });
    const box = agentgym.boxOf(node);
    const spots = [0.5, 0.15, 0.85].flatMap((down) => [0.5, 0.15, 0.85].map((across) => [box.x + across * box.width, box.y + down * box.height]));
    return spots.find(([x, y]) => node.contains(document.elementFromPoint(x, y))) ?? spots[0];
  };

  // Returns null if no drop-down has the focus, and otherwise whether it has the option.
  agentgym.chooseByText = (text) => {
    if (!agentgym.isDropDown(document.activeElement)) return null;
    const option = [...document.activeElement.options].find((each) => each.text === text.trim());
    if (option) choose(option);
    return Boolean(option);
  };

  function scrollerAt(x, y) {
    let node = document.elementFromPoint(x, y);
    while (node && !agentgym.canScroll(node)) node = node.parentElement;
    return node ?? document.scrollingElement;
  }

  agentgym.scroll = (x, y, pixels) => scrollerAt(x, y).scrollBy(0, pixels);

  // Selecting text in something that scrolls would move it in real time, so there a drag selects nothing.
  const refuse = (event) => event.preventDefault();
  agentgym.beginDrag = (x, y, toX, toY) => {
    const scrollers = [scrollerAt(x, y), scrollerAt(toX, toY)];
    if (scrollers.every((node) => node.scrollHeight <= node.clientHeight)) return;
    getSelection().removeAllRanges();
    addEventListener("selectstart", refuse, true);
  };
  agentgym.endDrag = () => removeEventListener("selectstart", refuse, true);

  agentgym.selectedText = () => getSelection().toString();
}
