// Lists what is visible on the page. An element keeps its ref for the whole episode.
{
  const NOT_THE_TASK = "#query, #reward-display, #sync-task-cover, #click-canvas, script, style";
  const CONTROLS = "button, input, textarea, select, option";
  const byRef = [];

  const tidy = (text) => text.replace(/\s+/g, " ").trim();
  const isTickable = (node) => node?.type === "checkbox" || node?.type === "radio";
  const drawnAs = (node) => (node.matches("option") && agentgym.isDropDown(node.closest("select")) ? node.closest("select") : node);

  agentgym.isDropDown = (node) => node instanceof HTMLSelectElement && !node.multiple && node.size <= 1;
  agentgym.byRef = (ref) => (byRef[ref - 1]?.isConnected && isVisible(byRef[ref - 1]) ? byRef[ref - 1] : null);

  agentgym.canScroll = (node) =>
    node.scrollHeight > node.clientHeight + 1 &&
    (node.matches("select[multiple]") || /auto|scroll/.test(getComputedStyle(node).overflowY));

  // A link that wraps has its middle outside itself, so its first line is taken.
  agentgym.boxOf = (node) => drawnAs(node).getClientRects()[0] ?? node.getBoundingClientRect();

  function isVisible(node) {
    const box = drawnAs(node).getBoundingClientRect();
    const hasSize = node instanceof SVGElement ? box.width + box.height > 0 : box.width * box.height > 0;
    return hasSize && drawnAs(node).checkVisibility({ visibilityProperty: true });
  }

  function colorOf(node) {
    const style = getComputedStyle(node);
    const color = node instanceof SVGGeometryElement || node instanceof SVGTextElement ? style.fill : style.backgroundColor;
    return color === "none" || color === "rgba(0, 0, 0, 0)" ? "" : color.replaceAll(" ", "");
  }

  function statesOf(node) {
    const states = {
      checked: isTickable(node) && node.checked,
      selected: node.selected === true,
      disabled: node.disabled === true,
      focused: node === document.activeElement && node !== document.body,
      scrollable: agentgym.canScroll(node),
    };
    return Object.keys(states).filter((name) => states[name]);
  }

  function describe(node, text) {
    if (!byRef.includes(node)) byRef.push(node);
    const box = agentgym.boxOf(node);
    const holdsValue = node.matches("input, textarea, select") && !isTickable(node);
    return {
      ref: byRef.indexOf(node) + 1,
      kind: node.matches("input") ? (isTickable(node) ? node.type : `input:${node.type}`) : node.localName,
      name: node.id ? `#${node.id}` : node.classList.length ? `.${node.classList[0]}` : "",
      text: tidy(text),
      value: holdsValue ? (node.matches("select") ? (node.selectedOptions[0]?.text ?? "") : node.value) : null,
      states: statesOf(node),
      color: colorOf(node),
      x: Math.round(box.x + box.width / 2),
      y: Math.round(box.y + box.height / 2),
      width: Math.round(box.width),
      height: Math.round(box.height),
    };
  }

  function controlText(node) {
    if (isTickable(node)) return node.closest("label")?.textContent ?? "";
    if (node.matches("button, option")) return node.textContent.trim() || node.title;
    return node.placeholder ?? "";
  }

  function* walk(node) {
    if (node.matches(NOT_THE_TASK)) return;
    const visible = isVisible(node);
    if (node.matches(CONTROLS)) {
      if (visible) yield describe(node, controlText(node));
      if (!node.matches("select")) return;
    } else if (visible && (agentgym.canScroll(node) || (!node.children.length && !tidy(node.textContent)))) {
      yield describe(node, "");
    }
    const namesItsBox = node.matches("label") && isTickable(node.querySelector("input"));
    for (const child of node.childNodes) {
      if (child instanceof Element) yield* walk(child);
      else if (child instanceof Text && tidy(child.data) && visible && !namesItsBox) yield describe(node, child.data);
    }
  }

  agentgym.elements = () => [...walk(document.body)];
}
